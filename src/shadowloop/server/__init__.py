"""The code that runs in `shadowloop serve` and the other commands.

The SDK's wheel leaves it out.
"""
