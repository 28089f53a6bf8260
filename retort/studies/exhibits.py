"""A study's further tables, figures and rating sheets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datamodules.dialogue import Corpus
from datamodules.settings import Task
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.ratings.criteria import CRITERIA, DIALOGUE_LEVEL
from evaluation.ratings.sheets import write_sheets
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from evaluation.scores.subsets import SUBSETS
from retort.config.values import Values
from retort.reports.audit import figures_grid, split_counts, utterance_counts
from retort.reports.charts import rows_chart
from retort.reports.compact import compact_grids, rows_of
from retort.reports.comparison import Group
from retort.reports.display import spaced_positions
from retort.reports.html import embedding_dots
from retort.reports.layout import Grid, Line, context_lines
from retort.reports.rating_candidates import sample_task
from retort.run.opening import open_run
from retort.run.results import REFERENCE
from retort.run.run import Run
from retort.studies.document import count, mapping, text, texts
from retort.studies.kept import Kept
from retort.studies.runs import StudyRun
from retort.studies.spec import Study
from retort.studies.tables import study_groups
from retort_core.errors import UserError, require_choice
from retort_core.names import file_name

# The keys that each kind takes besides `kind`, `rows` and `task`.
_KEYS = {
    "table": ("metrics", "subset"),
    "curve": ("metrics", "subset", "labels", "levels"),
    "corpus": (),
    "replies": ("samples", "subset"),
    "embeddings": (),
    "ratings": ("criteria", "samples", "raters", "subset"),
}


@dataclass(frozen=True)
class Exhibit:
    name: str
    kind: str
    rows: list[str]
    tasks: list[str]
    metrics: list[str]
    subset: str
    labels: list[str]  # of a curve's points, which are its rows
    levels: list[str]  # the rows that it has as horizontal lines
    criteria: str
    samples: int
    raters: int

    def takes(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


@dataclass
class Shown:
    name: str
    grids: list[Grid] = field(default_factory=list)
    charts: dict[str, str] = field(default_factory=dict)  # by title, an image's address
    embeddings: dict[str, Any] = field(default_factory=dict)
    note: str = ""


def read_exhibits(study: Study, runs: Sequence[StudyRun]) -> list[Exhibit]:
    return [_exhibit(name, content, study, runs) for name, content in study.exhibits.items()]


def _exhibit(name: str, content: Values, study: Study, runs: Sequence[StudyRun]) -> Exhibit:
    key, names = f"the exhibit {name}", [row.name for row in study.rows]
    require_choice(f"kind of {key}", kind := text(mapping(content, key).get("kind"), f"kind of {key}"), _KEYS)
    mapping(content, key, ("kind", "rows", "task", *_KEYS[kind]))
    rows, tasks, metrics, labels, levels = (
        texts(content.get(one), f"{one} of {key}") for one in ("rows", "task", "metrics", "labels", "levels")
    )
    subset, criteria = (
        text(content.get(one, usual), f"{one} of {key}")
        for one, usual in (("subset", "novel"), ("criteria", "xdailydialog"))
    )
    samples, raters = (
        count(content.get(one, usual), f"{one} of {key}")
        for one, usual in (("samples", "100" if kind == "ratings" else "5"), ("raters", "4"))
    )
    for row in (*rows, *levels):
        require_choice(f"A row of {key}", row, names)
    rows = rows or names
    chosen = [run for run in runs if run.row.name in rows]
    for task in tasks:
        require_choice(
            f"A task of {key}", task, dict.fromkeys(task for run in chosen for _, task in run.tables)
        )
    for metric in metrics:
        require_choice(
            f"A metric of {key}",
            metric,
            [*METRICS, *LIKELIHOODS, *{one for run in chosen for one in run.metrics}],
        )
    require_choice(f"subset of {key}", subset, SUBSETS)
    require_choice(f"criteria of {key}", criteria, [one for one in CRITERIA if one != DIALOGUE_LEVEL])
    if labels and len(set(labels)) != len(rows):
        raise UserError(f"{key} needs a different label for each of its {len(rows)} rows.")
    if kind == "embeddings" and (
        lacking := [run for run in chosen if "embeddings" not in run.values["stages"]]
    ):
        raise UserError(f"{key} needs `stages: embeddings` in the row {lacking[0].row.name}.")
    return Exhibit(
        name,
        kind,
        rows,
        tasks,
        metrics or study.metrics,
        subset,
        labels or rows,
        levels,
        criteria,
        samples,
        raters,
    )


class Exhibitor:
    """Tables and curves need only kept scores. The other kinds read each row's first run folder."""

    def __init__(
        self,
        study: Study,
        runs: Sequence[StudyRun],
        kept: Mapping[StudyRun, Kept],
        code: Mapping[str, Metric],
        out: Path,
    ) -> None:
        self.study, self.runs, self.kept, self.code, self.out = study, runs, kept, code, out

    def show(self, exhibit: Exhibit) -> Shown:
        make: Callable[[Exhibit], Shown] = getattr(self, f"_{exhibit.kind}")
        try:
            return make(exhibit)
        except UserError as error:
            return Shown(exhibit.name, note=str(error))

    def _groups(self, exhibit: Exhibit) -> list[Group]:
        names = [*exhibit.rows, *exhibit.levels]
        kept = {run: one for name in names for run, one in self.kept.items() if run.row.name == name}
        groups = study_groups(replace(self.study, metrics=exhibit.metrics), kept, self.code)
        if not (groups := [one for one in groups if exhibit.takes(one.task) and exhibit.subset in one.sizes]):
            raise UserError(f"None of its rows has been tested on {exhibit.subset} examples.")
        return groups

    def _table(self, exhibit: Exhibit) -> Shown:
        groups = self._groups(exhibit)
        for group in groups:
            group.tables = {exhibit.subset: rows_of(group, exhibit.subset)}
        return Shown(exhibit.name, compact_grids(groups, [exhibit.subset]))

    def _curve(self, exhibit: Exhibit) -> Shown:
        shown = Shown(exhibit.name)
        for group in self._groups(exhibit):
            rows = {row.label: row for row in rows_of(group, exhibit.subset)}
            points = {
                label: rows[name]
                for label, name in zip(exhibit.labels, exhibit.rows, strict=True)
                if name in rows
            }
            titles = {name: group.metrics[name].title for name in group.shown}
            levels = [rows[name] for name in exhibit.levels if name in rows]
            shown.charts[f"{group.title}, {exhibit.subset}"] = rows_chart(points, levels, titles)
        return shown

    def _folders(self, exhibit: Exhibit) -> dict[tuple[str, str], dict[str, StudyRun]]:
        """By table and row."""
        tables: dict[tuple[str, str], dict[str, StudyRun]] = {}
        for run in (run for name in exhibit.rows for run in self.runs if run.row.name == name):
            for table in (table for table in run.tables if exhibit.takes(table[1])):
                tables.setdefault(table, {}).setdefault(run.row.name, run)
        for run in (run for rows in tables.values() for run in rows.values()):
            if run not in self.kept or not run.has_stage("report"):
                raise UserError(f"It needs the finished run folder of {run.title}.")
        return tables

    def _corpus(self, exhibit: Exhibit) -> Shown:
        shown = Shown(exhibit.name)
        for run in dict.fromkeys(next(iter(rows.values())) for rows in self._folders(exhibit).values()):
            opened = open_run(run.folder.path)
            corpus, data = opened.corpus, opened.config.data
            title = f"{data.name} {', '.join(data.tasks)}"
            shown.grids.append(
                figures_grid(f"{title}, by split", "Split", split_counts(Corpus(corpus.splits), corpus, data))
            )
            shown.grids.append(
                figures_grid(f"{title}, by language", "Language", utterance_counts(corpus.splits))
            )
        return shown

    def _embeddings(self, exhibit: Exhibit) -> Shown:
        runs = dict.fromkeys(run for rows in self._folders(exhibit).values() for run in rows.values())
        return Shown(
            exhibit.name,
            embeddings={run.title: dots for run in runs if (dots := embedding_dots(run.folder.embeddings))},
        )

    def _texts(self, exhibit: Exhibit) -> Iterator[tuple[str, Run, list[Prediction], dict[str, list[str]]]]:
        """Each table's title, one of its runs, its examples, and each row's replies to them."""
        for (corpus, task), rows in self._folders(exhibit).items():
            replies = {}
            for name, run in rows.items():
                opened = open_run(run.folder.path)
                examples = [row for row in opened.predictions(self.kept[run].system) if row.task == task]
                replies[name] = [row.prediction for row in examples]
            yield f"{corpus} {task}", opened, examples, replies

    def _replies(self, exhibit: Exhibit) -> Shown:
        shown = Shown(exhibit.name)
        for title, run, examples, replies in self._texts(exhibit):
            pool = [position for position, row in enumerate(examples) if row.is_in(exhibit.subset)]
            for position in (pool[index] for index in spaced_positions(len(pool), exhibit.samples)):
                example = examples[position]
                dialogue = run.corpus.splits["test"][int(example.dialogue)]
                following = dialogue.texts(Task.parse(example.task).context)[len(example.context) + 1 :][:1]
                lines = context_lines(example)
                lines += [
                    Line([REFERENCE, example.reference]),
                    *(Line(["following", one]) for one in following),
                ]
                lines += [
                    Line([name, texts[position]], starts_block=not place)
                    for place, (name, texts) in enumerate(replies.items())
                ]
                shown.grids.append(
                    Grid(f"{title}, example {example.id}", ["Source", "Text"], lines, is_numeric=False)
                )
        return shown

    def _ratings(self, exhibit: Exhibit) -> Shown:
        place = Path("ratings", file_name(exhibit.name))
        if not (self.out / place).exists():  # once it does, it may hold ratings
            candidates = []
            for title, _, examples, replies in self._texts(exhibit):
                replies[REFERENCE] = [row.reference for row in examples]
                candidates += sample_task(title, examples, replies, exhibit.subset, exhibit.samples, 0)
            write_sheets(self.out / place, candidates, exhibit.criteria, exhibit.raters, 0)
        return Shown(
            exhibit.name,
            note=f"The sheets are in {place.as_posix()}. "
            "When they are filled in, give that folder to `retort ratings score`.",
        )
