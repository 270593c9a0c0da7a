"""Chat messages and templates, for training, generation and the export alike."""
