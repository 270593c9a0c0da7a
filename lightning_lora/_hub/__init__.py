"""Models in a folder or on the Hugging Face hub."""
