"""Alerting: rules watch the store, and channels tell whoever is on call.

A rule (`rules/`) returns signals. `alert.py` turns signals into alerts that are pending, firing or
resolved, and `state.py` stores them. `notifier.py` sends them to the channels (`channels/`).
`service.py` runs all of this inside `serve`.
"""
