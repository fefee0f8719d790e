"""Drawing an anonymised suite from recorded traffic."""
