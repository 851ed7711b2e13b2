"""Which processes the daemon captures, and how, within its budgets."""
