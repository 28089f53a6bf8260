"""Another tool's replies to the test examples."""

from collections.abc import Sequence

from datamodules.queries import Query
from lightning_modules.inference.reranker import Candidate
from retort.run.system import System


class Imported(System):
    """`retort import` gives it a reply for each test example."""

    settings = ("model.name",)
    splits = ()
    replies: Sequence[str] = ()

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        return [[Candidate(self.replies[query.number])] for query in queries]
