"""Where alerts go. A new kind of channel is a file here and a line in `kinds.py`."""
