"""What a pass would do on a GPU, counted on the meta device. Its times are estimates."""
