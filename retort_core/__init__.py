"""The little that every layer needs."""
