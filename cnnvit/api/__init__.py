"""The public verbs that join the two sides: they train or score, and then show what came of it."""
