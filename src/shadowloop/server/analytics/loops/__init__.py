"""Loop analytics: how success, cost and context change with a task's length."""
