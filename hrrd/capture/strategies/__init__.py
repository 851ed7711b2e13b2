"""The ways to cover a family of processes with events."""
