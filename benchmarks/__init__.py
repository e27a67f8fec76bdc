"""The benchmark suite: `python -m benchmarks`. docs/benchmarks.md describes the method."""
