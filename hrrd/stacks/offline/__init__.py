"""Names and source lines that a reading command adds after the capture."""
