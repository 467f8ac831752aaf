"""Each function takes tables, keyed by the models' labels, and returns one Figure."""
