"""The base class of assertions, and those that the SDK can also enforce."""
