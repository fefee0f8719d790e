"""Asking candidates and judges: endpoints, requests, retries and budgets."""
