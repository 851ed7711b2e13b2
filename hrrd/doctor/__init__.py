"""`hrrd doctor`."""
