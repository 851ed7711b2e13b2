"""Captured processes and their threads."""
