"""Send each framework's tool calls to the interceptor, whether or not its agent is attached."""
