"""Calling candidates and judges: endpoints, requests, retries, runners and budgets."""
