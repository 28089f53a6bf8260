"""Corpus readers, the leak audit, tokenizers and batching."""
