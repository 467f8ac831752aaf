"""What a trained model costs to use."""
