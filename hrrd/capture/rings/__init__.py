"""The ring buffers that all events write to, and the merge of their records by time."""
