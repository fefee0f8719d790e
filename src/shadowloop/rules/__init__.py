"""Pure rules that run both in the SDK and in the server, so that the two always agree."""
