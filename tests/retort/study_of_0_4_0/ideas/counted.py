from dataclasses import dataclass
from pathlib import Path

from evaluation.metric import Metric


@dataclass
class Options:
    words: Path


class Counted(Metric):
    def __init__(self, options: Options):
        self.words = options.words.read_text().split()

    def values(self, replies):
        return [sum(word in row.prediction for word in self.words) for row in replies]
