"""What the notebooks call: each function is one cell's worth of work."""
