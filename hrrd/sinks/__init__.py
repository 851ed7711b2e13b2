"""Where a recorder's batches go, for both `record` and `serve`."""
