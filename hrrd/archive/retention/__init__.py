"""Keeping an archive within its budgets."""
