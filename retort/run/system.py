"""The base classes of systems, and the meaning of their names.

A system is a way of replying, such as the model or a baseline. A query is a context to reply to. A wrapper is
a system that builds on another, as kNN or a reranker does. A system's layers are the system itself and all
the systems inside it.
"""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.queries import Query, by_task
from lightning_modules.inference.reranker import Candidate
from lightning_modules.settings import DecodeSettings
from retort.config.sources import source_files
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.plugins import is_built_in


class System:
    """A way of replying. Subclass it and define `candidates`, or subclass `Wrapper`.

    The constructor may take `options`. Retort also constructs systems just to list a run's stages, so load
    any weights in `load` instead.

    Attributes:
        name: The system's name in tables and files. Retort sets `name` and `run` after the constructor.
        run: The `Run` that the system belongs to.
        settings: The dotted keys and groups that the system reads, besides its options.
        splits: The splits that the system reads directly, rather than through a stage.
    """

    name: str
    run: Run
    settings: Sequence[str] = ()
    splits: Sequence[str] = ("train", "valid")

    files: Mapping[str, Path] = {}  # the files outside the run that the system reads, by label
    stage_names: Mapping[str, str] = {}  # old name to new name, for stages that clash with another system's
    needs: Sequence[str] = ()  # the names of required stages besides those from `stages()`, such as `fit`
    uses_model = False  # whether it runs the trained model. If so, testing is split across the devices.

    def stages(self) -> list[Stage]:
        """Return the stages that must have run before the system can reply."""
        return []

    def load(self) -> None:
        """Read the stages' results, and load any weights onto `run.device`. Each process calls this once."""

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        """Reply to several contexts of one task.

        Args:
            queries: The contexts.
            n: The number of candidates to generate for each query.

        Returns:
            For each query, from one to `n` candidates, the best first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define candidates.")

    def reply(self, queries: Sequence[Query]) -> list[Candidate]:
        """Return the best candidate for each of `queries`."""
        return [best for best, *_ in self.checked(self.candidates(queries, 1), queries)]

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        """Return the log-probability of each of `replies`, given the matching one of `queries`."""
        raise UserError(f"The system {self.name} cannot score a given reply.")

    def batched(self, queries: Sequence[Query], n: int = 1) -> list[list[Query]]:
        """Group the queries into batches for this system. Each batch holds one task."""
        return by_task(queries)

    def decode_settings(self) -> DecodeSettings:
        """Return the system's decoding settings. A query's `decoding` may override some of them."""
        return self.run.config.decode

    @property
    def streams_tokens(self) -> bool:
        """Whether each token is final once decoded, so that a query's `listener` can stream it to a user."""
        return False

    def scorer(self) -> "System | None":
        """Return the system whose `score` gives this system's perplexity, or None."""
        return None if type(self).score is System.score else self

    def in_conversation(self) -> AbstractContextManager[None]:
        """Return a context manager within which most queries extend earlier ones, so work can be reused."""
        return nullcontext()

    def later_stages(self) -> list[Stage]:
        """Return the analysis stages to run after testing."""
        return []

    def check(self) -> None:
        """Raise a UserError if the system cannot work. This is called before any stage, and before fit."""

    def check_method(self, method: Any) -> None:
        """Raise a UserError if the system cannot work with this LightningModule. It is called before fit."""

    def layers(self) -> Iterator["System"]:
        """Yield the systems that this system wraps, from the innermost outwards, and then itself."""
        yield self

    def loaded(self) -> "System":
        """Load every layer, and return this system."""
        for layer in self.layers():
            layer.load()
        return self

    def checked(
        self, candidate_lists: list[list[Candidate]], queries: Sequence[Query]
    ) -> list[list[Candidate]]:
        """Return `candidate_lists`, or raise a UserError unless it has candidates for each query."""
        rule = f"The system {self.name} must give a list of one or more Candidates for each query"
        if not isinstance(candidate_lists, list) or len(candidate_lists) != len(queries):
            raise UserError(f"{rule}. For {len(queries)} queries it gave {reprlib.repr(candidate_lists)}.")
        for query, candidates in zip(queries, candidate_lists, strict=True):
            if not (isinstance(candidates, list) and candidates and isinstance(candidates[0], Candidate)):
                raise UserError(f"{rule}. For {query.id or 'this one'} it gave {reprlib.repr(candidates)}.")
        return candidate_lists


class Wrapper(System):
    """A system that wraps another system. It may change the queries, the candidates, or both.

    Attributes:
        inner: The wrapped system.
    """

    inner: System

    def rewrite(self, query: Query) -> Query:
        """Return the query that the inner system gets in place of `query`."""
        return query

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        # `rewrite` may build a new Query, which would lose the caller's decoding settings and listener.
        rewritten = [
            replace(new, decoding={**old.decoding, **new.decoding}, listener=old.listener)
            for old, new in zip(queries, map(self.rewrite, queries), strict=True)
        ]
        return self.inner.candidates(rewritten, n)

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        return self.inner.score(list(map(self.rewrite, queries)), replies)

    def batched(self, queries: Sequence[Query], n: int = 1) -> list[list[Query]]:
        return self.inner.batched(queries, n)

    def decode_settings(self) -> DecodeSettings:
        return self.inner.decode_settings()

    @property
    def streams_tokens(self) -> bool:
        """False for a wrapper that overrides `candidates` or `reply`, since it may change the reply."""
        changes_only_queries = (
            type(self).candidates is Wrapper.candidates and type(self).reply is System.reply
        )
        return changes_only_queries and self.inner.streams_tokens

    def scorer(self) -> System | None:
        """Return this wrapper if it has a perplexity of its own, and otherwise None.

        A wrapper that changes only the candidates has none, since `score` does not reflect that change.
        """
        is_changed = type(self).score is not Wrapper.score or type(self).rewrite is not Wrapper.rewrite
        return self if is_changed and self.inner.scorer() else None

    def layers(self) -> Iterator[System]:
        yield from self.inner.layers()
        yield self

    def name_for(self, part: str) -> str:
        """Return this wrapper's full name, such as `knn+mbr`, given its own `part` of it, such as `mbr`."""
        return f"{self.inner.name}+{part}"


def uses_run_model(name: str) -> bool:
    """Return whether the named system is the run's model or its imported replies, with or without wrappers.

    This is false for baselines and for users' standalone systems. The name is enough to tell, because those
    systems are not allowed to be named `model` or `knn`.
    """
    return name.partition("+")[0] in ("model", "knn")


def main_system(names: Iterable[str]) -> str:
    """Return the name of the run's main system, which is the model with all of its wrappers.

    Args:
        names: The run's systems, planned or tested, in any order.
    """
    return max(filter(uses_run_model, names), key=lambda name: (name.count("+"), name.startswith("knn")))


def stages_of(system: System) -> list[Stage]:
    """Return the stages of all the system's layers.

    A stage without `settings` inherits its layer's settings. A user's stage also inherits its layer's files.
    """
    stages = []
    for layer in system.layers():
        for stage in layer.stages():
            stage.settings = layer.settings if stage.settings is None else stage.settings
            if not is_built_in(type(stage).__module__):
                stage.files = {**layer.files, **stage.files, **source_files(type(stage))}
            stage.rename(layer.stage_names)
            stages.append(stage)
    return stages
