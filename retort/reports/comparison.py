"""The comparison of score records, which gives scores, confidence intervals and significance tests.

`retort compare`, a run's report, a sweep and a study all build a `Comparison`. Their tables, findings and
verdicts only format it.

An entry is one system (the model, the model with kNN, or a baseline) with all of its seeds. A subset is a
part of the test set: all, leaked (near copies of training data), clean (not leaked) or novel (clean, and not
paraphrases either). A slice holds the examples that share a property, such as their turn number.

Scores of whole conversations get a `Comparison` of their own, in which each conversation is one example.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, stdev

from evaluation.metric import Metric
from evaluation.scores.perplexity import incomparable_likelihoods
from evaluation.scores.subsets import SUBSETS, DialogueCounts, TaskDialogues, estimates
from evaluation.statistics.significance import (
    FEWEST_DIALOGUES,
    SIGNIFICANT,
    Difference,
    Estimate,
    compare_estimates,
    holm,
)
from retort.reports.display import subset_title, with_split
from retort.reports.entries import Entry
from retort.run.folder import PEOPLE
from retort.run.score_record import ConversationSetup, TaskRecord

STAR, DAGGER = "*", "†"  # both mark a significant gap; a dagger means that it rests on one training seed


@dataclass(frozen=True)
class Score:
    value: float
    spread: float | None = None  # the standard deviation over seeds
    interval: tuple[float, float] | None = None
    difference: Difference | None = None  # this score minus that of `Comparison.against`
    p_value: float | None = None  # the difference's, Holm-corrected over the metric's entries and any slices

    @property
    def mark(self) -> str:
        """The significance mark: a star, a dagger if the test lacks the variation between seeds, or none."""
        if self.difference is None or self.p_value is None or self.p_value >= SIGNIFICANT:
            return ""
        return STAR if self.difference.of_methods else DAGGER


@dataclass(frozen=True)
class TableRow:
    label: str
    kind: str  # trained, baseline, reference, published or people
    scores: dict[str, Score]
    entry: Entry | None = None


@dataclass(frozen=True)
class Slice:
    examples: Collection[int]  # positions among the task's examples
    comparison: "Comparison"  # of those examples alone


EntryScores = dict[Entry, dict[str, Score]]  # by entry and metric


@dataclass(eq=False)
class Comparison:
    """The entries that were tested on one task of one corpus. `compare_entries` builds one.

    Attributes:
        entries: The trained entries, and then their baselines.
        against: The entry that the tables test the others against.
        dialogues: The test dialogues. A dialogue is clean or novel only if it is so in every run.
        metrics: The built-in metrics, and the optional ones in any entry's score records.
        code: `Metric` objects by name, for the formulas of metrics that are not means over examples.
        shown: The metrics that get a column if they were measured.
        tables: The rows of each subset that gets a table.
        notes: The notes to print below the tables.
        named_metrics: The user's choice of metrics, for plots.
        named_subset: The user's choice of subset, for the findings (the sentences that sum up the results).
        named_entries: The user's choice of entries, for `examined`.
        slices: The slices by key and name, such as `act` and `question`. `add_slices` fills this in.
        conversations: The comparisons of the entries' whole conversations, one for each setup.
        setup: In a comparison of conversations, how they were held. Otherwise None.
        setup_name: What to call those conversations, such as `self-chats of 10 turns`.
    """

    corpus: str
    task: str
    entries: list[Entry]
    against: Entry
    dialogues: TaskDialogues
    metrics: dict[str, Metric]
    code: Mapping[str, Metric]
    shown: list[str]
    tables: dict[str, list[TableRow]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    named_metrics: list[str] = field(default_factory=list)
    named_subset: str | None = None
    named_entries: list[Entry] = field(default_factory=list)
    slices: dict[str, dict[str, Slice]] = field(default_factory=dict)
    conversations: list["Comparison"] = field(default_factory=list)
    setup: ConversationSetup | None = None
    setup_name: str = ""
    _counts: dict[Entry, list[DialogueCounts]] = field(default_factory=dict, init=False)
    _subset_counts: dict[tuple[Entry, str], list[DialogueCounts]] = field(default_factory=dict, init=False)
    _estimates: dict[tuple[Entry, str], dict[str, Estimate]] = field(default_factory=dict, init=False)
    _scores: dict[str, EntryScores] = field(default_factory=dict, init=False)

    @property
    def split(self) -> str:
        """The split that all of the scores come from: `test` or `valid`."""
        return self.against.runs[0].record.split

    @property
    def title(self) -> str:
        return with_split(f"{self.corpus} {self.task}", self.split)

    def table_title(self, subset: str) -> str:
        if self.setup:
            return f"{self.title}, {self.setup.count:,} {self.setup_name}"
        return f"{self.title}, {subset_title(subset, self.sizes)}"

    @property
    def main_subset(self) -> str:
        """The subset that the findings are about: novel, unless the user chose another.

        For conversations, it is novel, or all if the openings come from a file. It has their only table.
        """
        return self.setup.subsets[-1] if self.setup else self.named_subset or "novel"

    @property
    def examined(self) -> list[Entry]:
        """The entries that are compared with `against` on each slice.

        Reports also sort the examples by the first entry's gap from `against`. The default is the other
        trained entries, or the baselines if there are none. Entries with the same system name as `against`
        come first, so that a model is compared with another run's model before its own kNN variant.
        """
        trained = [entry for entry in self.entries if entry.is_trained and entry is not self.against]
        trained.sort(key=lambda entry: entry.system != self.against.system)
        return self.named_entries or trained or list(self.against.baselines.values())

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of examples in each subset that has any."""
        return {subset: size for subset in SUBSETS if (size := self.dialogues.examples_in(subset))}

    def dialogues_in(self, subset: str, metric: str | None = None) -> int:
        """Count the subset's dialogues. A group of related dialogues counts as one."""
        return len(self.dialogues.units(subset, metric))

    def is_testable(self, subset: str, metric: str | None = None) -> bool:
        return self.dialogues_in(subset, metric) >= FEWEST_DIALOGUES

    def joined(self, other: "Comparison") -> "Comparison":
        """Return a comparison that also has the entries of another task with the same references."""
        return replace(
            self,
            entries=[*self.entries, *other.entries],
            dialogues=TaskDialogues.shared([self.dialogues, other.dialogues]),
            metrics=other.metrics | self.metrics,
        )

    def slice_of(
        self,
        examples: Collection[int],
        dialogues: Sequence[Sequence[int]],
        counts: Mapping[Entry, Sequence[DialogueCounts]],
    ) -> Slice:
        """Compare some entries on a part of the examples. The bootstrap still resamples whole dialogues.

        Args:
            examples: The positions of the slice's examples.
            dialogues: The positions of each dialogue's examples.
            counts: The entries to compare, each with its distinct runs' statistics, one row per example.
        """
        examples = set(examples)
        in_slice = {
            position: rows
            for position, dialogue in enumerate(dialogues)
            if (rows := [row for row in dialogue if row in examples])
        }
        counted = {name for runs in counts.values() for run in runs for name in run.statistics}
        part = replace(
            self,
            entries=list(counts),
            dialogues=self.dialogues.reduced_to({position: len(rows) for position, rows in in_slice.items()}),
            metrics={name: metric for name, metric in self.metrics.items() if name in counted},
            tables={},
            slices={},
        )
        for entry, runs in counts.items():
            part._counts[entry] = [run.select(list(in_slice.values())) for run in runs]
        return Slice(examples, part)

    def estimates(self, entry: Entry, subset: str) -> dict[str, Estimate]:
        """Return the entry's mean over its runs in each metric that can be tested on the subset."""
        if (entry, subset) not in self._estimates:
            self._estimates[entry, subset] = estimates(self._counts_of(entry, subset), entry.seeds)
        return self._estimates[entry, subset]

    def difference(self, entry: Entry, other: Entry, subset: str, metric: str) -> Difference | None:
        """Return the entry's score minus the other entry's, or None if that gap cannot be tested."""
        first, second = (self.estimates(side, subset).get(metric) for side in (entry, other))
        if first is None or second is None or metric in unshared_likelihoods([entry, other]):
            return None
        return compare_estimates(first, second, entry.is_paired_with(other), self.metrics[metric].value_range)

    def scores(self, subset: str) -> EntryScores:
        """Return each entry's scores by metric, with its gaps from `against` and their corrected p-values."""
        if subset not in self._scores:
            self._scores[subset] = self._tested_scores(subset)
        return self._scores[subset]

    def slice_scores(self, key: str, subset: str) -> dict[str, EntryScores]:
        """Return the scores on each slice that has examples in the subset, by the slice's name.

        A reader searches the slices for a significant gap, so one metric's p-values are corrected together,
        over all of the slices and entries.
        """
        by_slice = {
            name: {entry: dict(scores) for entry, scores in part.comparison.scores(subset).items()}
            for name, part in self.slices[key].items()
            if subset in part.comparison.sizes
        }
        _correct_p_values([scores for by_entry in by_slice.values() for scores in by_entry.values()])
        return by_slice

    def _tested_scores(self, subset: str) -> EntryScores:
        left_out = unshared_likelihoods(self.entries)
        names = [name for name in self.metrics if name not in left_out]
        scores = {entry: self._mean_scores(entry, subset, names) for entry in self.entries}
        # Of the baselines, only those built from the same training data as `against` are tested against it.
        tested = [entry for entry in self.entries if entry.is_trained and entry is not self.against]
        tested += [entry for entry in self.against.baselines.values() if entry in scores]
        for entry in tested:
            for name in names:
                if difference := self.difference(entry, self.against, subset, name):
                    scores[entry][name] = replace(scores[entry][name], difference=difference)
        _correct_p_values([scores[entry] for entry in tested])
        return scores

    def _mean_scores(self, entry: Entry, subset: str, names: Sequence[str]) -> dict[str, Score]:
        by_run = [
            self._stored_scores(results, subset) | counts.scores()
            for results, counts in zip(entry.results, self._counts_of(entry, subset), strict=True)
        ]
        scores = {}
        for name in (name for name in names if all(name in run for run in by_run)):
            values, interval = [run[name] for run in by_run], None
            if estimate := self.estimates(entry, subset).get(name):
                (low, high), (lowest, highest) = estimate.interval, self.metrics[name].value_range
                interval = max(low, lowest), min(high, highest)
            scores[name] = Score(fmean(values), stdev(values) if len(values) > 1 else None, interval)
        return scores

    def _stored_scores(self, results: TaskRecord, subset: str) -> dict[str, float]:
        """Return the scores that the record stores, if they cover exactly this subset's examples.

        They are the fallback for metrics that have no per-dialogue statistics to compute a score from.
        """
        stored, is_slice = results.scores.get(subset, {}), results.dialogues.sizes != self.dialogues.sizes
        if is_slice or self.setup or stored.get("n") != self.sizes.get(subset):
            return {}
        return {name: score for name, score in stored.items() if not self.dialogues.seen.get(name)}

    def _counts_of(self, entry: Entry, subset: str) -> list[DialogueCounts]:
        if entry not in self._counts:
            self._counts[entry] = (
                [scores.counts for scores in entry.conversations]
                if self.setup
                else [record.counts(entry.task, self.code) for record in entry.records]
            )
        if (entry, subset) not in self._subset_counts:
            selected = [counts.of_subset(self.dialogues, subset) for counts in self._counts[entry]]
            self._subset_counts[entry, subset] = selected
        return self._subset_counts[entry, subset]


def _correct_p_values(rows: Sequence[dict[str, Score]]) -> None:
    """Set the p-value of each score that has a gap, with Holm's correction over the rows of its metric."""
    for name in {name for row in rows for name in row}:
        tests = [(row, difference) for row in rows if name in row and (difference := row[name].difference)]
        corrected = holm([difference.p_value for _, difference in tests])
        for (row, _), p_value in zip(tests, corrected, strict=True):
            row[name] = replace(row[name], p_value=p_value)


def with_conversations(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the comparisons, each followed by the comparisons of its conversations."""
    return [part for comparison in comparisons for part in (comparison, *comparison.conversations)]


def conversation_rows(comparison: Comparison, subset: str) -> list[TableRow]:
    """Return the rows of a comparison of conversations. Any row for the corpus's own dialogues comes last."""
    rows = table_rows(comparison.scores(subset))
    people = {
        name: Score(mean)
        for entry in sorted(comparison.entries, key=lambda entry: entry.label)
        for scores in entry.conversations
        for name, mean in scores.people.get(subset, {}).items()
    }
    return [*rows, TableRow(PEOPLE, "people", people)] if people else rows


def table_rows(by_entry: EntryScores) -> list[TableRow]:
    return [
        TableRow(entry.label, "trained" if entry.is_trained else "baseline", scores, entry)
        for entry, scores in by_entry.items()
    ]


def unshared_likelihoods(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the likelihood metrics in which these entries cannot be compared, each with the reason."""
    records = (record for entry in entries for record in entry.results)
    return incomparable_likelihoods([record.diagnostics.get("reference_tokens", {}) for record in records])
