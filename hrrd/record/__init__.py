"""`hrrd record`."""
