"""Tokenizers, chat templates, and the encoding of examples as token ids."""
