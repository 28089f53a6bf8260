"""Building a `Comparison` of one task's entries, with its tables, notes and comparisons of conversations."""

from collections.abc import Mapping, Sequence

from datamodules.settings import SPLIT_TITLES
from evaluation.conversations.catalogue import CONVERSATION_METRICS
from evaluation.metric import Metric
from evaluation.scores.published import published_scores
from evaluation.scores.subsets import SUBSETS, TaskDialogues
from retort.reports.comparability import require_comparable, require_same_metrics
from retort.reports.comparison import (
    Comparison,
    Score,
    TableRow,
    conversation_rows,
    table_rows,
    unshared_likelihoods,
)
from retort.reports.display import distinct_subsets
from retort.reports.entries import Entry, entries_by_setup
from retort.run.score_record import ConversationSetup


def compare_entries(
    entries: Sequence[Entry], against: Entry, code: Mapping[str, Metric], subsets: Sequence[str] = SUBSETS
) -> Comparison:
    """Check that one task's entries are comparable, and compare them.

    Args:
        entries: The trained entries, and then the baselines that `add_baselines` gave them.
        against: The entry that the tables test the others against.
        code: `Metric` objects by name, for the formulas of metrics that are not means over examples.
        subsets: The subsets that get a table, unless they are empty or have the same examples as a superset.
    """
    require_comparable(entries)
    # Releases may describe a metric differently. Sorting keeps the entries' order from deciding which wins.
    records = [record for entry in sorted(entries, key=lambda entry: entry.label) for record in entry.records]
    metrics = {name: metric for record in records for name, metric in record.described(code).items()}
    left_out = unshared_likelihoods(entries)
    dialogues_by_run = [run.record.tasks[entry.task].dialogues for entry in entries for run in entry.runs]
    comparison = Comparison(
        corpus=records[0].corpus,
        task=against.task,
        entries=list(entries),
        against=against,
        dialogues=TaskDialogues.shared(dialogues_by_run),
        metrics=metrics,
        code=code,
        shown=[name for name in metrics if name not in left_out],
        notes=list(left_out.values()),
    )
    for subset in _subsets_with_tables(comparison, subsets):
        comparison.tables[subset] = table_rows(comparison.scores(subset))
    _add_published_rows(comparison)
    if any(dialogues.subsets != comparison.dialogues.subsets for dialogues in dialogues_by_run):
        comparison.notes.append(
            f"The runs disagree on which {SPLIT_TITLES[comparison.split]} dialogues are clean or novel. "
            "A dialogue counts as clean or novel here only if it does in every run."
        )
    if any(not entry.is_trained and entry not in against.baselines.values() for entry in entries):
        comparison.notes.append(
            f"The rows have different baselines. Only the baselines of {against.label} "
            "get a significance test."
        )
    _add_conversations(comparison)
    return comparison


def _add_conversations(comparison: Comparison) -> None:
    """Compare the conversations of the entries that have the same openings, turns and partner."""
    by_setup = entries_by_setup(comparison.entries)
    for number, (setup, entries) in enumerate(by_setup.items(), start=1):
        turns = f"{setup.turns:,} {'turn' if setup.turns == 1 else 'turns'}"
        name = f"conversations of {turns} with a partner" if setup.partner else f"self-chats of {turns}"
        name += f" (setup {number})" if len(by_setup) > 1 else ""
        comparison.conversations.append(_compare_conversations(comparison, setup, name, entries))
    if len(by_setup) > 1:
        comparison.notes.append(
            "The runs' conversations differ in their openings, their number of turns or their partner. Each "
            "setup has its own table. Do not compare scores between those tables."
        )


def _compare_conversations(
    of_replies: Comparison, setup: ConversationSetup, setup_name: str, entries: Sequence[Entry]
) -> Comparison:
    by_label = sorted(entries, key=lambda entry: entry.label)  # so that the entries' order decides nothing
    runs = [
        (run.path, run.record.tasks[entry.task].conversations) for entry in by_label for run in entry.runs
    ]
    require_same_metrics([(path, scores.metrics) for path, scores in runs if scores])
    described = {name: metric for _, scores in runs if scores for name, metric in scores.metrics.items()}
    optional = {name: described[name].as_metric() for name in described if name not in CONVERSATION_METRICS}
    metrics = optional | {name: metric for name, metric in CONVERSATION_METRICS.items() if name in described}
    trained = {entry.label: entry for entry in entries if entry.is_trained}
    comparison = Comparison(
        corpus=of_replies.corpus,
        task=of_replies.task,
        entries=list(entries),
        against=trained.get(of_replies.against.label) or trained[min(trained)],
        dialogues=TaskDialogues.shared([scores.dialogues for _, scores in runs if scores]),
        metrics=metrics,
        code={},
        shown=list(metrics),
        setup=setup,
        setup_name=setup_name,
    )
    comparison.tables[comparison.main_subset] = conversation_rows(comparison, comparison.main_subset)
    return comparison


def _subsets_with_tables(comparison: Comparison, wanted: Sequence[str]) -> list[str]:
    # For a metric that is a trained model, a test dialogue also counts as leaked if it overlaps that
    # model's training data. Two otherwise equal subsets can then differ in that metric, so both get a table.
    if any(comparison.dialogues.seen.values()):
        return [subset for subset in wanted if subset in comparison.sizes]
    return distinct_subsets(comparison.sizes, wanted)


def _add_published_rows(comparison: Comparison) -> None:
    """Add a paper's figures to the table of all examples, if a run has that paper's corpus and tasks."""
    if "all" not in comparison.tables:
        return
    rows: dict[str, TableRow] = {}
    settings = (record.published for entry in comparison.entries for record in entry.results)
    for setting in filter(None, settings):
        suffix = " multilingual" if len(setting.trained_tasks) > 1 else ""
        for published in published_scores(setting, comparison.task):
            label = f"{published.system}{suffix} (published)"
            scores = {name: Score(value) for name, value in published.scores.items()}
            rows[label] = TableRow(label, "published", scores)
            comparison.notes.append(
                f"Published rows are quoted from {published.paper}, who used their own training and scoring "
                "code. Retort did not measure them. The paper gives scores only for the whole test set."
            )
    comparison.tables["all"] += rows.values()
