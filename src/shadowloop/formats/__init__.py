"""Codecs for each model API's wire format."""
