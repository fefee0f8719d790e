"""The scores of a replay."""
