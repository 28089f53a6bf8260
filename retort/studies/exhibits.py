"""A study's exhibits: additional tables, figures and rating sheets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datamodules.dialogue import Corpus
from datamodules.settings import Task
from evaluation.metric import Metric
from evaluation.predictions import Prediction
from evaluation.ratings.criteria import DIALOGUE_LEVEL
from evaluation.ratings.sheets import Candidate, Key, write_sheets
from evaluation.scores.catalogue import METRICS
from evaluation.scores.perplexity import LIKELIHOODS
from retort.reports.audit import figures_grid, split_counts, utterance_counts
from retort.reports.charts import rows_chart
from retort.reports.compact import compact_conversation_grids, compact_grids, rows_of
from retort.reports.comparison import Comparison, with_conversations
from retort.reports.display import spaced_positions
from retort.reports.entries import ScoredRun
from retort.reports.html import embedding_dots
from retort.reports.layout import Grid, Line, context_lines
from retort.reports.rating_candidates import require_one_setup, sample_openings, sample_task
from retort.reports.transcripts import Transcript, sample_for_page, transcripts_by_opening
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.results import REFERENCE
from retort.run.run import Run
from retort.studies.comparisons import compare_rows
from retort.studies.runs import StudyRun
from retort.studies.schema import Exhibit
from retort.studies.spec import Study
from retort_core.errors import UserError, errors_prefixed, require_choice
from retort_core.names import file_name

_SEED = 0  # for sampling and shuffling the examples on rating sheets


@dataclass
class ExhibitContent:
    """The content of one exhibit in the report."""

    name: str
    grids: list[Grid] = field(default_factory=list)
    charts: dict[str, str] = field(default_factory=dict)  # each image's URL, by title
    embeddings: dict[str, Any] = field(default_factory=dict)
    transcripts: dict[Comparison, list[list[Transcript]]] = field(default_factory=dict)  # grouped by opening
    note: str = ""
    is_outdated: bool = False  # if true, the report repeats the note beside the claims' verdicts


def check_exhibits(study: Study, runs: Sequence[StudyRun]) -> None:
    """Check each exhibit against the tasks, metrics and stages of its rows."""
    for name, exhibit in study.exhibits.items():
        chosen = [run for run in runs if run.row.name in exhibit.rows]
        tasks = dict.fromkeys(task for run in chosen for _, task in run.tables)
        metrics = dict.fromkeys(
            [*METRICS, *LIKELIHOODS, *(metric for run in chosen for metric in run.metrics)]
        )
        with errors_prefixed(f"{study.path}: "):
            for task in exhibit.tasks:
                require_choice(f"a task of the exhibit {name}", task, tasks)
            for metric in exhibit.metrics:
                require_choice(f"a metric of the exhibit {name}", metric, metrics)
            for run in chosen:
                if exhibit.kind == "embeddings" and "embeddings" not in run.values["stages"]:
                    raise UserError(
                        f"the exhibit {name} needs `stages: embeddings` in the row {run.row.name}."
                    )
                if _shows_conversations(exhibit) and run.values["conversations"]["name"] == "none":
                    raise UserError(f"the exhibit {name} needs `conversations` in the row {run.row.name}.")


def _shows_conversations(exhibit: Exhibit) -> bool:
    return exhibit.kind == "conversations" or exhibit.criteria == DIALOGUE_LEVEL


class ExhibitBuilder:
    """The builder of a study's exhibits.

    `build` calls the method that is named after the exhibit's kind, such as `_table`. Tables and curves need
    only the score records in `scored`. The other kinds read the folder of each row's first run.
    `metric_implementations` has the metrics that are not simple means.
    """

    def __init__(
        self,
        study: Study,
        runs: Sequence[StudyRun],
        scored: Mapping[StudyRun, ScoredRun],
        metric_implementations: Mapping[str, Metric],
        out: Path,
    ) -> None:
        self.study, self.runs, self.scored, self.out = study, runs, scored, out
        self.metric_implementations = metric_implementations

    def build(self, name: str) -> ExhibitContent:
        exhibit, content = self.study.exhibits[name], ExhibitContent(name)
        try:
            getattr(self, f"_{exhibit.kind}")(exhibit, content)
        except UserError as error:
            return ExhibitContent(name, note=str(error))
        return content

    def _all_comparisons(self, exhibit: Exhibit) -> list[Comparison]:
        """Compare the exhibit's rows on each of its tasks."""
        names = [*exhibit.rows, *exhibit.levels]
        scored = {
            run: scores for name in names for run, scores in self.scored.items() if run.row.name == name
        }
        baseline = self.study.baseline if self.study.baseline in names else names[0]
        metrics = exhibit.metrics or self.study.metrics
        comparisons = compare_rows(scored, baseline, metrics, self.metric_implementations)
        return [comparison for comparison in comparisons if exhibit.covers(comparison.task)]

    def _comparisons(self, exhibit: Exhibit) -> list[Comparison]:
        """Return the comparisons of the tasks that have examples in the exhibit's subset."""
        comparisons = [
            comparison for comparison in self._all_comparisons(exhibit) if exhibit.subset in comparison.sizes
        ]
        if not comparisons:
            raise UserError(f"None of the exhibit's rows has been tested on {exhibit.subset} examples.")
        return comparisons

    def _table(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        comparisons = self._comparisons(exhibit)
        for comparison in comparisons:
            comparison.tables = {exhibit.subset: rows_of(comparison, exhibit.subset)}
        content.grids = [
            *compact_grids(comparisons, [exhibit.subset]),
            *compact_conversation_grids(comparisons),
        ]

    def _curve(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        for comparison in with_conversations(self._comparisons(exhibit)):
            if not comparison.shown:  # the exhibit's metrics are only of replies, or only of conversations
                continue
            subset = comparison.main_subset if comparison.setup else exhibit.subset
            rows = {row.label: row for row in rows_of(comparison, subset)}
            points = {
                label: rows[name]
                for label, name in zip(exhibit.labels, exhibit.rows, strict=True)
                if name in rows
            }
            titles = {name: comparison.metrics[name].title for name in comparison.shown}
            levels = [rows[name] for name in exhibit.levels if name in rows]
            title = f"{comparison.title}, {comparison.setup_name or subset}"
            content.charts[title] = rows_chart(points, levels, titles)

    def _first_runs(self, exhibit: Exhibit) -> dict[tuple[str, str], dict[str, StudyRun]]:
        """Return each row's first run, by corpus and task and then by row. The runs must be finished."""
        tables: dict[tuple[str, str], dict[str, StudyRun]] = {}
        for run in (run for name in exhibit.rows for run in self.runs if run.row.name == name):
            for table in (table for table in run.tables if exhibit.covers(table[1])):
                tables.setdefault(table, {}).setdefault(run.row.name, run)
        for run in (run for rows in tables.values() for run in rows.values()):
            self._require_folder(run)
        return tables

    def _require_folder(self, run: StudyRun) -> None:
        if run not in self.scored or not run.has_stage("report"):
            raise UserError(f"This exhibit needs the finished run folder of {run.title}.")

    def _corpus(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        for run in dict.fromkeys(next(iter(rows.values())) for rows in self._first_runs(exhibit).values()):
            opened = open_run(run.folder.path)
            corpus, data = opened.corpus, opened.config.data
            title = f"{data.name} {', '.join(data.tasks)}"
            content.grids.append(
                figures_grid(f"{title}, by split", "Split", split_counts(Corpus(corpus.splits), corpus, data))
            )
            content.grids.append(
                figures_grid(f"{title}, by language", "Language", utterance_counts(corpus.splits))
            )

    def _embeddings(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        runs = dict.fromkeys(run for rows in self._first_runs(exhibit).values() for run in rows.values())
        content.embeddings = {
            run.title: dots for run in runs if (dots := embedding_dots(run.folder.embeddings))
        }

    def _replies_by_task(
        self, exhibit: Exhibit
    ) -> Iterator[tuple[str, Run, list[Prediction], dict[str, list[str]]]]:
        """Yield a title, a run, the examples and each row's replies, for each corpus and task."""
        for (corpus, task), rows in self._first_runs(exhibit).items():
            replies = {}
            for name, run in rows.items():
                opened = open_run(run.folder.path)
                examples = [
                    example for example in opened.predictions(self.scored[run].system) if example.task == task
                ]
                replies[name] = [example.prediction for example in examples]
            yield f"{corpus} {task}", opened, examples, replies

    def _replies(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        for title, run, examples, replies in self._replies_by_task(exhibit):
            pool = [position for position, example in enumerate(examples) if example.is_in(exhibit.subset)]
            for position in (pool[index] for index in spaced_positions(len(pool), exhibit.samples)):
                example = examples[position]
                dialogue = run.divided.corpus.splits["test"][int(example.dialogue)]
                next_turn = dialogue.texts(Task.parse(example.task).context)[len(example.context) + 1 :][:1]
                lines = context_lines(example)
                lines += [
                    Line([REFERENCE, example.reference]),
                    *(Line(["following", utterance]) for utterance in next_turn),
                ]
                lines += [
                    Line([name, texts[position]], starts_block=not number)
                    for number, (name, texts) in enumerate(replies.items())
                ]
                content.grids.append(
                    Grid(f"{title}, example {example.id}", ["Source", "Text"], lines, is_numeric=False)
                )

    def _transcripts(self, comparison: Comparison) -> list[list[Transcript]]:
        """Return the rows' transcripts by opening, for a comparison of conversations."""
        rows = [entry for entry in comparison.entries if entry.is_trained]
        return transcripts_by_opening(rows, self._folder_of, with_people=False)

    def _folder_of(self, scored: ScoredRun) -> RunFolder:
        run = next(run for run in self.scored if self.scored[run] is scored)
        self._require_folder(run)
        return run.folder

    def _conversations(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        for of_replies in self._all_comparisons(exhibit):
            for comparison in of_replies.conversations:
                content.transcripts[comparison] = sample_for_page(
                    self._transcripts(comparison), exhibit.samples
                )

    def _conversations_to_rate(self, exhibit: Exhibit) -> list[Candidate]:
        examples = {title: examples for title, _, examples, _ in self._replies_by_task(exhibit)}
        candidates = []
        for of_replies in self._all_comparisons(exhibit):
            title = f"{of_replies.corpus} {of_replies.task}"
            require_one_setup(title, len(of_replies.conversations))
            for openings in map(self._transcripts, of_replies.conversations):
                candidates += sample_openings(title, openings, examples[title], exhibit.samples, _SEED)
        if not candidates:
            raise UserError("None of the exhibit's rows held conversations on its tasks.")
        return candidates

    def _items_to_rate(self, exhibit: Exhibit) -> list[Candidate]:
        """Sample the replies or the conversations that go on the rating sheets."""
        if _shows_conversations(exhibit):
            return self._conversations_to_rate(exhibit)
        candidates = []
        for title, _, examples, replies in self._replies_by_task(exhibit):
            replies[REFERENCE] = [example.reference for example in examples]
            candidates += sample_task(title, examples, replies, exhibit.subset, exhibit.samples, _SEED)
        return candidates

    def _ratings(self, exhibit: Exhibit, content: ExhibitContent) -> None:
        """Write the rating sheets if there are none. They are never overwritten: raters may have copies."""
        relative_path = f"ratings/{file_name(content.name)}"
        if not (folder := self.out / relative_path).exists():
            write_sheets(folder, self._items_to_rate(exhibit), exhibit.criteria, exhibit.raters, _SEED)
        try:
            changes = Key.in_folder(folder).changes(self._items_to_rate(exhibit), exhibit.criteria)
        except UserError as error:
            content.note = (
                f"The sheets are in {relative_path}, but whether they are up to date is unknown. {error}"
            )
            return
        content.is_outdated = bool(changes)
        if changes:
            content.note = (
                f"The rating sheets in {relative_path} are out of date: they no longer match "
                f"{' or '.join(changes)}. To get new sheets with the next report, rename that folder. Its "
                "ratings are kept."
            )
        else:
            content.note = (
                f"The sheets are in {relative_path}. When they are filled in, give that folder to "
                "`retort ratings score`."
            )
