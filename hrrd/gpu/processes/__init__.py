"""Which processes use a GPU, and how much."""
