"""An archive in the formats of other tools: one module for each, with a function `write`."""
