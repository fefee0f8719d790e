"""The rules that raise alerts."""
