"""Alerting: rules watch the store, and channels tell whoever is on call.

A rule (`rules/`) returns signals. `alert.py` turns signals into alerts that are pending, firing or
resolved, and `state.py` stores them. `holds.py` says which are silenced or covered by another, and
`notifier.py` sends the rest to the channels (`channels/`). `silencing.py` begins and ends silences.
`service.py` runs all of this inside `serve`.
"""
