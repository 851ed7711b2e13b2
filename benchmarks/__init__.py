"""hrrd's cost, beside perf's and py-spy's. docs/benchmarks.md has the results and the method."""
