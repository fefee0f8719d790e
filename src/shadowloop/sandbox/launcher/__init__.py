"""The program that builds the confinement and then watches it. Begin at `start.py`.

It runs in its own interpreter, because a process with threads cannot enter a user namespace.
It is imported there as plain `launcher`, to start quickly: use only the standard library and
relative imports.
"""
