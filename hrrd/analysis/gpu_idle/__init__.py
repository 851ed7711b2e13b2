"""Why a GPU was idle. docs/gpu-idle.md has the method."""
