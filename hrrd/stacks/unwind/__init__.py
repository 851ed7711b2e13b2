"""Unwinding a copy of a stack by `.eh_frame`."""
