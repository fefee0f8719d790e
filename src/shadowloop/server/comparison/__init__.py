"""How a candidate's decisions differ from the reference's. These are pure functions."""
