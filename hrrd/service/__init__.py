"""The loops of `record` and `serve`, and what the daemon offers to operators."""
