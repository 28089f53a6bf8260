"""Systems: text in, replies out. `_parts` lists Retort's own, and the config names any others."""

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from datamodules.queries import Query
from evaluation.scores.baselines import BASELINES
from lightning_modules.inference.reranker import Candidate
from retort.config.sources import source_files
from retort.config.targets import Target, imported, input_files, sections
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.plugins import is_built_in

if TYPE_CHECKING:
    from retort.run.run import Run


class System:
    """A way of replying. Subclass it and define `candidates`, or subclass `Wrapper`.

    Its constructor may take `options`, and is also called to plan a run, so it should load nothing.

    Attributes:
        name: Its name in tables and files. Retort sets it, and `run`, after the constructor.
        run: The `Run` that it belongs to.
        settings: The dotted keys and groups that it reads, besides its own options.
        splits: The splits that it reads itself, and not through a stage.
    """

    name: str
    run: "Run"
    settings: Sequence[str] = ()
    splits: Sequence[str] = ("train", "valid")

    files: Mapping[str, Path] = {}
    needs: Sequence[str] = ()  # stages that others declare
    uses_model = False  # so it is tested on every device

    def stages(self) -> list[Stage]:
        """The stages that must have run before it can reply."""
        return []

    def load(self) -> None:
        """Read its stages' results, and load its weights onto `run.device`. Each process calls this once."""

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        """Reply to several contexts of one task.

        Args:
            queries: The contexts.
            n: How many replies to each are wanted.

        Returns:
            For each query, from one to `n` candidates, the best first.
        """
        raise NotImplementedError(f"{type(self).__name__} must define candidates.")

    def reply(self, queries: Sequence[Query]) -> list[Candidate]:
        """The best candidate for each of `queries`."""
        return [best for best, *_ in self.checked(self.candidates(queries, 1), queries)]

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        """The log-probability of each of `replies` after its one of `queries`, if the system has one."""
        raise UserError(f"The system {self.name} cannot score a given reply.")

    def batches(self, queries: Sequence[Query], n: int = 1) -> list[list[int]]:
        """The positions of the queries that should be answered together."""
        return [list(range(len(queries)))] * bool(queries)

    def scorer(self) -> "System | None":
        """The system whose `score` gives its perplexity, if it has one."""
        return None if type(self).score is System.score else self

    def later_stages(self) -> list[Stage]:
        """Those that examine it for the report."""
        return []

    def check(self) -> None:
        """Raise a UserError if it cannot work. This is called before any stage, and again before fit."""

    def check_method(self, method: Any) -> None:
        """Raise a UserError if it could not use what this method trains. This is called before fit."""

    def layers(self) -> Iterator["System"]:
        """From the innermost system to this one."""
        yield self

    def loaded(self) -> "System":
        for layer in self.layers():
            layer.load()
        return self

    def checked(self, found: list[list[Candidate]], queries: Sequence[Query]) -> list[list[Candidate]]:
        rule = f"The system {self.name} must give a list of one or more Candidates for each query"
        if not isinstance(found, list) or len(found) != len(queries):
            raise UserError(f"{rule}. For {len(queries)} queries it gave {reprlib.repr(found)}.")
        for query, each in zip(queries, found, strict=True):
            if not (isinstance(each, list) and each and isinstance(each[0], Candidate)):
                raise UserError(f"{rule}. For {query.id or 'this one'} it gave {reprlib.repr(each)}.")
        return found


class Wrapper(System):
    """A system that is made of another. It may change the queries, the candidates, or both.

    Attributes:
        inner: The system that it wraps.
    """

    inner: System

    def rewrite(self, query: Query) -> Query:
        """The query that the inner system gets in place of `query`."""
        return query

    def candidates(self, queries: Sequence[Query], n: int) -> list[list[Candidate]]:
        return self.inner.candidates(list(map(self.rewrite, queries)), n)

    def score(self, queries: Sequence[Query], replies: Sequence[str]) -> list[float]:
        return self.inner.score(list(map(self.rewrite, queries)), replies)

    def batches(self, queries: Sequence[Query], n: int = 1) -> list[list[int]]:
        return self.inner.batches(queries, n)

    def scorer(self) -> System | None:
        """If it changes only its candidates, the inner system's probabilities are not its own."""
        is_changed = type(self).score is not Wrapper.score or type(self).rewrite is not Wrapper.rewrite
        return self if is_changed and self.inner.scorer() else None

    def layers(self) -> Iterator[System]:
        yield from self.inner.layers()
        yield self

    def name_for(self, part: str) -> str:
        return f"{self.inner.name}+{part}"


@dataclass(frozen=True)
class Part:
    """A system as the config names it, before anything wraps it or is wrapped in it."""

    name: str
    make: Callable[[], System]
    wraps: bool = False
    section: str | None = None  # of the config, with its code and options


def _built_in(path: str, *arguments: Any) -> Callable[[], System]:
    """Imported only when it is used, since `retort import` and the reports do without torch."""
    return lambda: resolve_name(f"retort.pipeline.systems.{path}")(*arguments)


def _parts(run: "Run") -> Iterator[Part]:
    """Wrappers apply in this order: kNN needs the model's tokens, and a reranker has the last word."""
    values = run.values
    if "imported" in run.record:
        yield Part("model", _built_in("imported.Imported"))
    else:
        yield Part("model", _built_in("model.Model"))
    if run.config.knn.enabled:
        yield Part("knn", _built_in("knn.Knn"), wraps=True, section="knn")
    if run.config.exemplars._target_:
        yield Part("exemplars", _built_in("exemplars.Exemplars"), wraps=True, section="exemplars")
    for section in sections(values, ["systems"]):
        target = Target.named_in(values, section, System)
        yield Part(section.partition(".")[2], target, issubclass(imported(values, section), Wrapper), section)
    if run.config.rerank._target_:
        yield Part(run.config.rerank.name, _built_in("reranked.Reranked"), wraps=True, section="rerank")
    for name in BASELINES:
        yield Part(name, _built_in("baseline.Baseline"))


def planned_systems(run: "Run") -> dict[str, System]:
    """By name, with nothing loaded: the model under each choice of the wrappers, and then the others."""
    model, *parts = _parts(run)
    wrappers = [part for part in reversed(parts) if part.wraps]
    choices = product(*([None, part] for part in wrappers))
    chains = [[model, *filter(None, reversed(choice))] for choice in choices]
    systems = [_composed(run, chain) for chain in [*chains, *([part] for part in parts if not part.wraps)]]
    return {system.name: system for system in systems}


def baseline_of(run: "Run", name: str) -> System:
    """Unlike `planned_systems`, this imports nothing that the run names."""
    return _composed(run, [Part(name, _built_in("baseline.Baseline"))]).loaded()


def _composed(run: "Run", chain: Sequence[Part]) -> System:
    *inner, part = chain
    system = part.make()
    system.run, system.name = run, part.name
    if isinstance(system, Wrapper):
        system.inner = _composed(run, inner)
        system.name = system.name_for(part.name)
    if part.section:
        system.settings = (*system.settings, part.section)
        system.files = {**system.files, **input_files(run.values, part.section)}
    return system


def stages_of(system: System) -> list[Stage]:
    """Those of all its layers. One that names no settings reads its layer's, and a user's its files too."""
    stages = []
    for layer in system.layers():
        for stage in layer.stages():
            stage.settings = layer.settings if stage.settings is None else stage.settings
            if not is_built_in(type(stage).__module__):
                stage.files = {**layer.files, **stage.files, **source_files(type(stage))}
            stages.append(stage)
    return stages
