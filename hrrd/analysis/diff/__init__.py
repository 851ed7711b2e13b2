"""Compares two selections by function, and says what has grown by too much."""
