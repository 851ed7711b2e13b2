"""Finding processes in an archive, and reading their data."""
