"""The Prometheus metrics at `/metrics`.

`meters.py` counts in memory. `totals.py` and `gauges.py` read the store, `families.py` defines the
counters that come from it, and `endpoint.py` answers a scrape.
"""
