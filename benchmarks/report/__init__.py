"""From results to tables, plots and pages: `python -m benchmarks.report`."""
