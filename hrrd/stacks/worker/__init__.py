"""The worker process, which opens binaries to unwind stacks and to name frames."""
