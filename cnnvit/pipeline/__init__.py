"""Executes a study's notebooks with papermill: budget, training, evaluation, latency, report."""
