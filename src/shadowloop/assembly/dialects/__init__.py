"""One module for each way of describing agents in spans."""
