"""The earlier names of `per_dialogue`, until their callers have moved."""

from evaluation.statistics.per_dialogue import DistinctGrams, Means, Sums, Units
from evaluation.statistics.per_dialogue import Statistic as Tally

__all__ = ["DistinctGrams", "Means", "Sums", "Tally", "Units"]
