"""What TRL needs on mps."""
