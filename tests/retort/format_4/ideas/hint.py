from dataclasses import dataclass, replace

from retort.run.stage import Stage
from retort.run.system import Wrapper


@dataclass
class HintOptions:
    letters: int = 4


class Phrasebook(Stage):
    """For each long word, the first training response that followed it."""

    name = "phrasebook"
    splits = ["train"]
    needs = []

    def __init__(self, letters):
        self.letters = letters

    def run(self, run):
        train, book = run.examples["train"], {}
        for row in range(len(train)):
            for word in train.past(row)[-1].lower().split():
                if len(word) >= self.letters:
                    book.setdefault(word, train.response(row))
        return book


class Hint(Wrapper):
    def __init__(self, options: HintOptions):
        self.options = options

    def stages(self):
        return [Phrasebook(self.options.letters)]

    def load(self):
        self.book = self.run.result("phrasebook")

    def hint(self, query):
        words = [word for word in query.context[-1].lower().split() if word in self.book]
        return self.book[max(words, key=len)] if words else None

    def rewrite(self, query):
        return replace(query, grounding=self.hint(query) or query.grounding)

    def candidates(self, queries, n):
        return [
            [replace(one, evidence={**one.evidence, "hint": self.hint(query)}) for one in found]
            for query, found in zip(queries, super().candidates(queries, n))
        ]
