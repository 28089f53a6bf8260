"""The systems that a run tests. Those that need no model are `evaluation.baselines.BASELINES`."""

from typing import NamedTuple

from conf.schema import Config


class SystemPlan(NamedTuple):
    """The run's generator, with or without retrieval and reranking."""

    retrieval: bool
    reranker: str | None = None

    @classmethod
    def named(cls, name: str) -> "SystemPlan":
        base, _, reranker = name.partition("+")
        return cls(base == "knn", reranker or None)

    @property
    def name(self) -> str:
        return ("knn" if self.retrieval else "model") + (f"+{self.reranker}" if self.reranker else "")

    @property
    def stage(self) -> str:
        return f"test {self.name}"


def systems_of(config: Config) -> list[SystemPlan]:
    """The plainest comes first, and the one that chat uses last."""
    rerankers = [None, config.rerank.name] if config.rerank._target_ else [None]
    retrievals = [False, True] if config.knn.enabled else [False]
    return [SystemPlan(retrieval, reranker) for reranker in rerankers for retrieval in retrievals]
