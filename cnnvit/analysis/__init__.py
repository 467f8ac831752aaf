"""From run records to findings: the refusals, intervals and selection. No torch and no data."""
