"""The report, and the tables and sentences that the terminal and the web pages share.

`query.build_report` gathers the figures, and `frames` gives them to pandas. The other modules each
format one section. They take rows as `--json` prints them.
"""
