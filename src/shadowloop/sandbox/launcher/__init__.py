"""The program that builds the sandbox and then watches it. Begin at `start.py`.

It runs in its own interpreter, because it forks and gives up its privileges. It is imported there
as plain `launcher`, so that it starts quickly. Use only the standard library and relative imports
here.
"""
