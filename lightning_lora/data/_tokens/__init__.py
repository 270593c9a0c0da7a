"""Tokenizing chats and text, and caching the result."""
