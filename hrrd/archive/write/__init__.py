"""Writing captures, on threads of its own."""
