"""A made-up host, on which the real engine and the real policies run in milliseconds."""
