"""How a candidate's decisions differ from the reference's. Nothing here does I/O."""
