"""Alerts: their rules, their state and their delivery."""
