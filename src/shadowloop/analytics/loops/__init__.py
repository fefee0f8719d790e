"""How an agent's loop fares: success by length, recovery, retries and the cost of failure."""
