"""Questions over an archive."""
