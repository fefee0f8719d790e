"""Chat messages as each API spells them, to and from our records."""
