"""What a run will need, from a model's config alone."""
