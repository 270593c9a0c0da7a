"""Packed attention and fused operations."""
