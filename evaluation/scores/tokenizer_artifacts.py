"""The earlier name of `refuse_artifacts`, until its callers have moved."""

from evaluation.scores.reply_files import refuse_artifacts as refuse_leftovers

__all__ = ["refuse_leftovers"]
