"""The way of a batch to the archive and the other sinks."""
