"""Which processes to capture, and which unit, container, pod or job they belong to."""
