"""What is gathered about a process besides its counters."""
