"""From addresses to frames, and from frames to function names."""
