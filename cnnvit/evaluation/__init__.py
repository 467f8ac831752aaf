"""Scores stored weights. Apart from `training`, so that a new measure changes no fingerprint."""
