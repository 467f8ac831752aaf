"""The two networks, a name -> a module with the right head, and what a module costs."""
