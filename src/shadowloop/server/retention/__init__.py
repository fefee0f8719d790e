"""Removing data from the store, by age (`expiry.py`) or on request (`erasure.py`).

`selection.py` chooses the traces, `requests.py` writes the choice down, and `remover.py` carries it
out.
"""
