"""`hrrd watch`."""
