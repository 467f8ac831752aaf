"""Takes models out of a study, and brings timings from the target device back into it."""
