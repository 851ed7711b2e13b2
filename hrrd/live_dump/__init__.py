"""Takes the stacks of a running process and its descendants, with no daemon, and without stopping them."""
