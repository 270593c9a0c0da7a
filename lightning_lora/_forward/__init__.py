"""Running a batch through the model."""
