"""Find secrets, card numbers and contact details in text. `rules/masking.py` replaces them."""
