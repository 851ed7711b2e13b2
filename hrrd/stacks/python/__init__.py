"""Turns the interpreter's registers and stack slots, as a sample holds them, into Python frames."""
