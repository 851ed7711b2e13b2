"""Results as lines for a terminal. Nothing here decides anything."""
