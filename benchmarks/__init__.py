"""Training speed against a stock loop and against Lightning: `python -m benchmarks`."""
