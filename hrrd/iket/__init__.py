"""Checks the patches that NVIDIA's in-kernel event tracer makes to GPU kernels. docs/iket.md gives the rules."""


class IketError(Exception):
    """The files of a run cannot be checked. The message is one line."""
