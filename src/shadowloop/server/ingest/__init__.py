"""Turning requests and files into facts."""
