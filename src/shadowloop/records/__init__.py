"""The data types that the SDK and the server share."""
