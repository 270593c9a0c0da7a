"""4-bit NF4 weights."""
