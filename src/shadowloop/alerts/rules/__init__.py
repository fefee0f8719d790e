"""The rules. A new one is a function here and a line in `table.py`."""
