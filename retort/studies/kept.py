"""A finished run's scores for each dialogue, with no weights and no text: all that a study's tables need."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count, groupby
from pathlib import Path

import numpy as np

from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.protocols import lasting_parts
from evaluation.scores.baselines import BASELINES
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from evaluation.scores.subsets import DialogueCounts
from evaluation.statistics.per_dialogue import packed
from evaluation.statistics.tallies import DistinctGrams, Means, Sums, Tally
from retort.config.values import Values
from retort.reports.comparison import published_setting
from retort.run.fingerprint import Fingerprint
from retort.run.migrations.kept_scores import migrated_baseline, migrated_record
from retort.run.reference_tokens import short_hash
from retort.run.results import Results
from retort.run.score_record import MetricDescription, ScoreRecord, reading_compressed
from retort.studies.costs import cost_of
from retort.studies.identity import Identity
from retort_core.errors import UserError
from retort_core.files import atomic_path, content_hash
from retort_core.moved_classes import with_current_names

FORMAT = 2
_DESCRIPTION = ("title", "higher_is_better", "value_range", "tested", "is_mean", "counts_replies")


def keep_record(
    results: Results, system: str, path: Path, folder: Path, run_fingerprint: Fingerprint
) -> None:
    """Copy the system's record to `path`, and its baselines' records into `folder`, where runs share them."""
    record = results.records[system]
    for name in missing_baselines(record, folder):
        results.records[name].write(folder / record.baselines[name])
    replace(record, run_fingerprint=run_fingerprint).write(path)


def read_kept(path: Path) -> ScoreRecord:
    with reading_compressed(path) as content:
        return migrated_record(content)


def missing_baselines(record: ScoreRecord, folder: Path) -> list[str]:
    return [name for name, file in record.baselines.items() if not (folder / file).exists()]


def kept_baselines(record: ScoreRecord, folder: Path) -> dict[str, ScoreRecord]:
    """Return the records of the baselines that had this record's training data, by name."""
    baselines = {}
    for name, file in record.baselines.items():
        if not (folder / file).exists():
            raise UserError(
                f"{folder / file} is missing. Copy all of scores/ from where the study's rows ran."
            )
        with reading_compressed(folder / file) as content:
            baselines[name] = migrated_baseline(content, name, record)
    return baselines


@dataclass
class Kept:
    identity: Identity
    source: str | None  # the hash of the metrics.json that this was made from
    seed: int | str
    system: str
    is_fullest: bool  # whether that system is the one that a row stands for by default
    model: str | None  # the hash of the checkpoint
    signature: list[str]
    metrics: dict[str, Values]  # those that not every run has
    notes: list[str]
    cost: dict[str, float]
    tasks: dict[str, Values]
    scored: dict[str, Values]  # by task, the system's scores and its counts for each dialogue
    baselines: dict[str, str]  # the names of their files, which runs with equal baselines share

    @classmethod
    def of(cls, results: Results, identity: Identity, system: str, is_fullest: bool) -> "Kept":
        # A reader's notes may quote its files, and a metric's identity may hold a path.
        notes = [note for note in results.notes if note not in results.record["data"]["notes"]]
        metrics = {
            name: {key: one[key] for key in _DESCRIPTION if key in one}
            | {"identity": short_hash([one["identity"]])}
            for name, one in results.extra_metrics.items()
        }
        return cls(
            identity,
            content_hash(results.folder.metrics),
            results.seed,
            system,
            is_fullest,
            content_hash(results.folder.best_checkpoint),
            lasting_parts(results.signature),
            metrics,
            notes,
            cost_of(results.run, system),
            {task: _examples(results, task) for task in results.tasks},
            _scores(results, system),
            {name: _baseline_file(results, name, metrics) for name in BASELINES if name in results.systems},
        )

    def write(self, path: Path) -> None:
        _write(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Kept":
        with _reading(path) as content:
            if content.pop("format") < FORMAT:
                content["source"] = None  # so that it gains the newer metrics, if its run folder is at hand
            return cls(Identity(**with_current_names(content.pop("identity"))), **content)

    def write_baselines(self, results: Results, folder: Path) -> None:
        for name in self.lacking_baselines(folder):
            _write(folder / self.baselines[name], {"scored": _scores(results, name)})

    def lacking_baselines(self, folder: Path) -> list[str]:
        return [name for name, file in self.baselines.items() if not (folder / file).exists()]

    def baseline(self, name: str, folder: Path) -> "Kept":
        if not (path := folder / self.baselines[name]).exists():
            raise UserError(f"{path} is missing. Copy all of scores/ from where the study's rows ran.")
        with _reading(path) as content:
            return replace(self, system=name, scored=content["scored"])

    def scores(self, _system: str, task: str) -> dict[str, dict[str, float]]:
        """As `Results.scores`, for its one system."""
        return self.scored[task]["scores"]

    def described(self, code: Mapping[str, Metric]) -> dict[str, Metric]:
        """Its metrics. A formula other than the mean needs its own `code`."""
        metrics = METRICS | LIKELIHOODS
        for name, description in self.metrics.items():
            if description["is_mean"] or name in code:
                metrics[name] = code.get(name) or Metric()
                vars(metrics[name]).update(
                    {key: description[key] for key in ("title", "higher_is_better", "tested")},
                    value_range=MetricDescription.in_summary(description).as_metric().value_range,
                )
        return metrics

    def counts(self, task: str, metrics: Mapping[str, Metric]) -> DialogueCounts:
        tallies = {
            name: _tally(packed, metrics[name])
            for packed in self.scored[task]["tallies"]
            for name in packed["metrics"]
            if name in metrics
        }
        sizes = np.array(self.tasks[task]["sizes"])
        for name, description in self.metrics.items():
            # Format 1 kept only each dialogue's sum and count.
            if (
                description["is_mean"]
                and "counts_replies" not in description
                and type(sums := tallies.get(name)) is Sums
            ):
                tallies[name] = Means.of_sums(sums.counts, sizes)
        return DialogueCounts(sizes, tallies, [name for name in tallies if metrics[name].tested])


def _write(path: Path, content: Values) -> None:
    text = json.dumps({"format": FORMAT, **content}, separators=(",", ":"))
    with atomic_path(path) as temporary:
        temporary.write_bytes(gzip.compress(text.encode(), mtime=0))


@contextmanager
def _reading(path: Path) -> Iterator[Values]:
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
        if content["format"] > FORMAT:
            raise UserError(f"{path} is from a later Retort. Upgrade Retort.")
        yield content
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Restore it, or delete it to have it made again.") from error


def _baseline_file(results: Results, name: str, metrics: dict[str, Values]) -> str:
    replies = content_hash(results.folder.predictions(name))
    return f"{name}-{short_hash([FORMAT, replies, results.metrics['systems'][name], metrics])}.json.gz"


def _of_task(results: Results, system: str, task: str) -> list[Prediction]:
    return [row for row in results.predictions(system) if row.task == task]


def _examples(results: Results, task: str) -> Values:
    rows, published = _of_task(results, "model", task), published_setting(results, task)
    dialogues = [list(turns) for _, turns in groupby(rows, lambda row: row.dialogue)]
    groups: dict[str, int] = {}  # numbered, since their names may be users' names
    return {
        "contexts": short_hash(row.context for row in rows),
        "responses": short_hash((row.id, row.references) for row in rows),
        **results.token_hashes(task),
        "sizes": list(map(len, dialogues)),
        "subsets": [turns[0].subset for turns in dialogues],
        "groups": [
            None if turns[0].group is None else groups.setdefault(turns[0].group, len(groups))
            for turns in dialogues
        ],
        "seen": {
            name: {
                str(number): seen[turns[0].dialogue]
                for number, turns in enumerate(dialogues)
                if turns[0].dialogue in seen
            }
            for name, seen in results.seen_by_metrics.items()
        },
        "published": published and asdict(published),
    }


def _scores(results: Results, system: str) -> dict[str, Values]:
    return {task: _task_scores(results, system, task) for task in results.tasks}


def _task_scores(results: Results, system: str, task: str) -> Values:
    counts = DialogueCounts.of(_of_task(results, system, task), results.metrics_of(system))
    sharing: dict[str, list[str]] = {}  # BLEU and F1 are formulas over the same counts
    for name, tally in counts.tallies.items():
        sharing.setdefault(json.dumps(_packed(tally)), []).append(name)
    tallies = [json.loads(packed) | {"metrics": names} for packed, names in sharing.items()]
    return {"scores": results.scores(system, task), "tallies": tallies}


def _packed(tally: Tally) -> Values:
    if isinstance(tally, Means):
        return {"values": packed(tally)["values"]}
    if isinstance(tally, Sums):
        return {
            "columns": [(one.astype(int) if (one % 1 == 0).all() else one).tolist() for one in tally.counts.T]
        }
    if not isinstance(tally, DistinctGrams):
        raise UserError(
            f"A study cannot keep a metric's {type(tally).__name__}. Give it `values` or `counts`."
        )
    # An n-gram's hash could be looked up, so it becomes its rank by frequency. Most occur in one dialogue.
    frequencies = Counter(np.concatenate(tally.ids).tolist())
    ranks = {gram: rank for rank, (gram, dialogues) in enumerate(frequencies.most_common()) if dialogues > 1}
    shared = [sorted(ranks[gram] for gram in ids.tolist() if gram in ranks) for ids in tally.ids]
    unique = [len(ids) - len(some) for ids, some in zip(tally.ids, shared, strict=True)]
    return {"shared": shared, "unique": unique, "totals": tally.totals.tolist()}


def _tally(packed: Values, metric: Metric) -> Tally:
    if "values" in packed:
        return Means.of(packed["values"])
    if "columns" in packed:
        return Sums(np.array(packed["columns"], dtype=np.float64).T, metric.score)
    fresh = count(-1, -1)
    ids = [
        np.array([*shared, *(next(fresh) for _ in range(unique))], dtype=np.int64)
        for shared, unique in zip(packed["shared"], packed["unique"], strict=True)
    ]
    return DistinctGrams(ids, np.array(packed["totals"]))
