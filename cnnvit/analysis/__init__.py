"""From run records to results: the refusals, intervals and selection. No torch and no data."""
