"""The receivers of OTLP and decisions, over HTTP and gRPC."""
