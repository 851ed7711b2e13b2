"""The capture engine: from the kernel's records to batches of rows for each process.

Code outside uses only `recorder`, `interfaces`, `planner` and `host_checks`. docs/architecture.md has the design.
"""
