"""A study file -> validated, frozen specs, and the identity of each run."""
