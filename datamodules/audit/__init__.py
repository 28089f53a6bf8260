"""The leak audit, which finds held-out dialogues that copy or paraphrase training dialogues."""
