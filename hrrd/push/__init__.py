"""Sends the profiles in an archive to a store, and keeps note of what has been sent."""
