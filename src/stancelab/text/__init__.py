"""Tokenization, token IDs and language identification."""
