"""Which held-out dialogues the training split gives away."""
