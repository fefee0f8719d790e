"""The assertions that only the server applies, and the code that runs them.

Nothing here does I/O.
"""
