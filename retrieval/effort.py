"""How hard an index searches, and raising that until it finds enough of the nearest keys."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from retrieval.settings import KnnSettings

# Above 0.9 by about the error of a measured recall, so that other queries get 0.9 too.
WANTED_RECALL = 0.92


class Effort(NamedTuple):
    probes: int = 16
    rerank: int = 3

    def under(self, settings: KnnSettings) -> "Effort":
        """With whichever values the user has set."""
        return Effort(
            settings.probes or self.probes, self.rerank if settings.rerank is None else settings.rerank
        )


# From here on, a finer index is the cheaper way to find more.
MOST_EFFORT = Effort(probes=256, rerank=24)


def raised(effort: Effort, measure: Callable[[Effort], float]) -> tuple[Effort, float]:
    """Double whichever value gains more, until the recall is enough or both have reached `MOST_EFFORT`."""
    recall = cache(measure)
    while recall(effort) < WANTED_RECALL:
        doubled = (
            effort._replace(rerank=min(2 * effort.rerank or Effort().rerank, MOST_EFFORT.rerank)),
            effort._replace(probes=min(2 * effort.probes, MOST_EFFORT.probes)),
        )
        if not (greater := [candidate for candidate in doubled if candidate > effort]):
            break
        effort = max(greater, key=recall)
    return effort, recall(effort)
