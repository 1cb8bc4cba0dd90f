"""What is sampled: data, constraints, the target, its coordinates and its starts."""
