"""Statistical methods, each under its textbook name."""
