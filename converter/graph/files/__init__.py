"""What loading and saving are made of."""
