"""Which perf events a capture needs, and their descriptors. Nothing here knows of processes."""
