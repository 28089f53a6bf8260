"""The earlier place of two functions, until their callers have moved."""

from evaluation.scores.perplexity import incomparable_likelihoods
from retort.run.score_record import short_hash

__all__ = ["incomparable_likelihoods", "short_hash"]
