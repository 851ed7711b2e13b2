"""The recorder's side: mappings, and queues to the worker process. Nothing here reads a binary or waits."""
