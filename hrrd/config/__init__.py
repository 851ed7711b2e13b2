"""Settings: each flag, key and variable, and what they add up to."""
