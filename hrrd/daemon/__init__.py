"""`hrrd serve`."""
