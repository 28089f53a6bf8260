"""Making preference pairs from a reranker's best and worst candidates, on training contexts.

The candidates always come from the model alone. With kNN or exemplars, a training context would retrieve its
own response. `retort pairs` prints the pairs, and the stage `Pairs` saves them in the run's folder.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from datamodules.audit.audited import HELD_OUT, deduplicated
from datamodules.examples import Examples
from datamodules.queries import Query
from datamodules.settings import Task
from lightning_modules.training import ranks
from retort.config.values import Values
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.test import SystemStage, answer_queries
from retort.run.fingerprint import Fingerprint
from retort.run.run import Run
from retort.run.system import System
from retort_core.errors import UserError
from retort_core.files import text_hash, write_text
from retort_core.json_values import json_line
from retort_core.text import spelling

log = logging.getLogger(__name__)

DEFAULT_COUNT = 1000  # how many training contexts `retort pairs` and a study draw by default


class Preference(NamedTuple):
    """The best and the worst candidate for one context."""

    chosen: str
    rejected: str


class Pairs(SystemStage):
    """Saves the pairs of `pairs.count` training contexts for each task. `system` is the reranked model."""

    revision = 1
    writes = ("stages/pairs/*.jsonl",)

    def __init__(self, system: System) -> None:
        super().__init__("pairs", system)
        self.name, self.splits = "pairs", ("train", "valid")
        # The count only selects contexts, so it is not among the settings that decide a context's pair.
        self.candidate_settings = ["seed", *(key for layer in system.layers() for key in layer.settings)]
        self.settings = [*self.candidate_settings, "pairs"]

    def run(self, run: Run) -> dict[str, int]:
        system, count = run.system(self.system.name), run.config.pairs.count
        assert count is not None
        maker, sizes = PairMaker(system), {}
        for task in run.config.data.parsed_tasks:
            queries = training_queries(run, task, count)
            answer_queries(system, f"Making {task} pairs", maker.rank, maker.unranked(queries))
            maker.gather()
            lines = maker.lines(queries)
            if ranks.rank() == 0:
                write_text(run.folder.pairs(str(task)), "".join(f"{line}\n" for line in lines))
            sizes[str(task)] = len(lines)
        return sizes


def reranked_model(run: Run, advice: str) -> str:
    """Return the name of the system that makes pairs: the model with its reranker and no other add-on."""
    if run.config.rerank._target_ is None:
        raise UserError(f"Pairs come from a reranker, and this run has none. {advice}")
    return f"model+{run.config.rerank.name}"


def training_queries(run: Run, task: Task, count: int) -> list[Query]:
    """Draw up to `count` different training contexts of the task, and return them in the corpus's order.

    The run's seed decides the draw, and a larger count includes every context of a smaller count. Training on
    these contexts cannot leak held-out data: none of them is also a validation or test context, or comes from
    a dialogue that a validation or test dialogue copies.
    """
    train, settings = run.examples["train"], run.config.data
    held_out = [dialogue for split in HELD_OUT for dialogue in run.corpus.splits[split]]
    trained_on = [dialogue for dialogue in train.dialogues if not dialogue.added]
    uncopied = set(map(id, deduplicated(trained_on, held_out, replace(settings, dedupe=True))))
    held_out_examples = Examples.cut(held_out, [task], "all")
    # The held-out contexts, and later also the contexts that have been drawn.
    taken = {_context_key(held_out_examples, row) for row in range(len(held_out_examples))}

    def usable(rows: Iterable[int]) -> Iterable[int]:
        for row in rows:
            if id(train.dialogue_of(row)) in uncopied and (key := _context_key(train, row)) not in taken:
                taken.add(key)
                yield row

    shuffled = np.random.default_rng(run.config.seed).permutation(train.rows_by_task()[task])
    rows = sorted(islice(usable(shuffled), count))
    if len(rows) < min(count, len(shuffled)):
        log.info(
            f"Only {len(rows):,} of the {len(shuffled):,} training contexts of {task} can be used. The "
            "others are repeats, or overlap the validation or test data."
        )
    return run.queries("train", rows)


def _context_key(examples: Examples, row: int) -> str:
    return spelling(" ".join(examples.past(row)))


class PairMaker:
    """Ranks candidates with a loaded reranked system, and caches each context's result in the run's folder.

    Results are appended to the cache after every batch, so an interruption loses one batch at most. Each
    process writes a separate file, whose name starts with a hash of all that the results depend on.
    """

    def __init__(self, system: Any) -> None:  # importing its class, `Reranked`, would be circular
        self.system, self.run = system, system.run
        stage, run = Pairs(system), system.run
        hashes = stage.file_hashes(run)
        if run.has_model:  # this hash covers the weights, and the code of any custom generator
            hashes["model"] = text_hash(Fit(run.values).result_hash(run))
        inputs = Fingerprint.of(run.values, stage.candidate_settings, hashes, None, {"pairs": stage.revision})
        self.cache_name = text_hash(json.dumps([inputs.digest, run.precision, system.reranker.tuned]))[:16]
        # Each ranked context's pair, by its row in the training split. None means that it gave no pair.
        self.preferences: dict[int, Preference | None] = ranks.on_first(self._read_cache)

    def unranked(self, queries: Sequence[Query]) -> list[Query]:
        """Return the queries that have no cached result."""
        return [query for query in queries if query.number not in self.preferences]

    def rank(self, batch: Sequence[Query]) -> list[Preference | None]:
        """Generate and rank the candidates of one batch, and cache the results."""
        preferences = [
            _best_and_worst([candidate.text for candidate in candidates], scores)
            for candidates, scores in self.system.scored_candidates(batch)
        ]
        results = list(zip((query.number for query in batch), preferences, strict=True))
        path = self.run.folder.pair_cache / f"{self.cache_name}-{ranks.rank()}.jsonl"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as stream:
                # The line break comes first, to end any partial line that a killed process left.
                stream.write(f"\n{json.dumps(results)}")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error
        self.preferences.update(results)
        return preferences

    def gather(self) -> None:
        """Add the results of the run's other processes."""
        for share in ranks.gather(self.preferences):
            self.preferences.update(share)

    def lines(self, queries: Sequence[Query]) -> list[str]:
        """Return a line of JSON for each of the ranked queries that has a pair, and log the counts."""
        train = self.run.examples["train"]
        units, pairs = train.units(), list[Values]()
        for query in queries:
            row = query.number
            if preference := self.preferences[row]:
                labels = {kind: name for kind, name in train.label_names(row).items() if kind in query.labels}
                pairs.append(
                    {
                        "prompt": train.messages(row),
                        "chosen": [{"role": "assistant", "content": preference.chosen}],
                        "rejected": [{"role": "assistant", "content": preference.rejected}],
                        # Pairs with the same conversation_id stay in one split when they are read back.
                        "conversation_id": int(units[row]),
                        "labels": labels,
                        "id": query.id,
                    }
                )
        if not pairs:
            raise UserError(
                f"None of {len(queries):,} training contexts gave a pair. A pair needs two different "
                "candidates with different scores, and a context that is not in the held-out data. Raise "
                "rerank.candidates or decode.temperature, or use more training data."
            )
        log.info(
            f"Made {len(pairs):,} pairs from {len(queries):,} training contexts. Left out: "
            f"{len(queries) - len(pairs):,} whose candidates were all equal, in text or in score."
        )
        return list(map(json_line, pairs))

    def _read_cache(self) -> dict[int, Preference | None]:
        preferences = {}
        for path in sorted(self.run.folder.pair_cache.glob(f"{self.cache_name}-*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # the contexts of a damaged line are ranked again
                    for number, texts in json.loads(line):
                        preferences[number] = Preference(*map(str, texts)) if texts else None
        return preferences


def _best_and_worst(texts: Sequence[str], scores: np.ndarray) -> Preference | None:
    """Return the best text, and the worst text with different words and a lower score. Skip blank texts."""
    ranked = [index for index in np.argsort(-scores, kind="stable") if texts[index].strip()]
    for index in reversed(ranked):
        best = ranked[0]
        if scores[index] < scores[best] and spelling(texts[index]) != spelling(texts[best]):
            return Preference(texts[best], texts[index])
    return None
