"""Chat messages and templates, for training and for generation alike."""
