"""Each module is a command: python -m benchmarks.NAME. docs/reference/benchmarks.md has their figures."""
