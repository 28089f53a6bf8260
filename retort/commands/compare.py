"""`retort compare`: runs side by side, with intervals and paired tests."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, RenderableType

from retort.commands.train import RunCodeDir
from retort_core.errors import UserError, require, require_choice
from retort_core.terminal import visible

if TYPE_CHECKING:
    from retort.reports.comparison import Comparison
    from retort.reports.layout import Grid
    from retort.run.results import Results

FORMATS = ("terminal", "markdown", "latex", "csv")
SORT_ORDERS = ("order", "gap")
_SHOWN_SUBSETS = {
    "all": ("all", "clean", "novel"),
    **{name: (name,) for name in ("clean", "novel", "leaked")},
}
_WIDE_TERMINAL = 180


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Finished run folders.", metavar="RUN...")],
    baseline: Annotated[
        Path | None,
        typer.Option(
            help="The run folder or system name to test the others against. Default: the first run's model."
        ),
    ] = None,
    subset: Annotated[
        str | None,
        typer.Option(
            help="The test examples to use: leaked (near copies of training data), clean (not leaked), "
            "novel (clean, and not paraphrases either) or all, which also shows clean and novel. "
            "Default: findings on novel examples, and a table for each subset."
        ),
    ] = None,
    slice_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--slice",
            help="Show where the gaps come from, by turn, context_length, reference_length, act, emotion or "
            "topic. Can be repeated.",
            metavar="KEY",
        ),
    ] = None,
    systems: Annotated[
        list[str] | None,
        typer.Option(
            "--system",
            help="The row that --slice and --sort gap compare with the --baseline, such as copy. "
            "Can be repeated. Default: the other trained systems.",
            metavar="NAME",
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            help="Plot scores against this setting. If you are tuning the setting, use runs made with "
            "data.evaluate_on=valid.",
            metavar="KEY",
        ),
    ] = None,
    output_format: Annotated[
        str, typer.Option("--format", help=f"The tables' format: {', '.join(FORMATS)}.")
    ] = "terminal",
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    replies: Annotated[
        int, typer.Option(help="Print the replies to this many examples, instead of scores.")
    ] = 0,
    sort: Annotated[
        str,
        typer.Option(
            help="Which examples --replies prints. order: evenly spaced ones. gap: those where two systems "
            "differ most, in both directions, by the first of --metrics (default: f1_gain)."
        ),
    ] = "order",
    metrics: Annotated[
        list[str] | None, typer.Option(help="The metrics to show, such as bleu1,bleu4,dist2. Default: all.")
    ] = None,
    compact: Annotated[
        bool, typer.Option("--compact", help="Print a table for a paper, with one line per system.")
    ] = False,
    name: Annotated[
        list[str] | None,
        typer.Option(
            help="Rename a row, a system, or all rows of a run folder. Can be repeated.", metavar="OLD=NEW"
        ),
    ] = None,
    config_dir: RunCodeDir = None,
) -> None:
    """Compare runs, with 95% confidence intervals and significance tests.

    Runs that differ only in their seed are averaged into one row. Each corpus and task gets its own tables.

    Example: retort compare runs/transformer runs/hdld --subset novel --compact --format latex
    """
    from evaluation.scores.subsets import SUBSETS
    from retort.reports import formats, layout
    from retort.reports.compact import compact_conversation_grids, compact_grids
    from retort.reports.comparison import with_conversations
    from retort.reports.latex import latex
    from retort.reports.runs import compare_runs, open_results
    from retort.reports.slices import SLICE_KEYS
    from retort.reports.summary import print_findings
    from retort.reports.sweeps import require_swept

    require_choice("--format", output_format, FORMATS)
    require(replies >= 0, "--replies", replies, "0 or more")
    require_choice("--sort", sort, SORT_ORDERS)
    keys = _comma_separated(slice_keys or [])
    for key in keys:
        require_choice("--slice", key, SLICE_KEYS)
    if sort == "gap" and not replies:
        raise UserError("--sort gap chooses the examples of --replies. Add --replies N.")
    if keys and replies:
        raise UserError(
            "--replies prints no scores to slice. To read one slice's replies, use --slice with --html."
        )
    if systems and not (keys or sort == "gap"):
        raise UserError("--system applies to --slice and to --sort gap. Add one of them.")
    if subset is not None:
        require_choice("--subset", subset, SUBSETS)
    if by is not None and output_format != "terminal" and html is None:
        raise UserError(f"--format {output_format} cannot show the plot of --by {by}. Add --html FILE.")
    against: Path | str | None = baseline
    if baseline is not None and (baseline.expanduser() / "run.json").is_file():
        runs = [*runs, baseline]
    elif baseline is not None:
        against = str(baseline)
    results = open_results(runs, config_dir)

    subsets = list(_SHOWN_SUBSETS[subset] if subset else SUBSETS)
    comparisons = compare_runs(results, against, subsets, by, _parse_renames(name or []))
    if by is not None:
        require_swept(by, results, comparisons)
    for comparison in comparisons:
        comparison.named_subset = subset
    if metrics and any(comparison.tables for comparison in comparisons):
        _choose_columns(comparisons, metrics)
        if (keys or sort == "gap") and not any(comparison.shown for comparison in comparisons):
            raise UserError("--slice and --sort gap need a metric of single replies in --metrics.")
    _choose_systems(comparisons, systems or [])
    if keys:
        _add_slices(comparisons, results, keys, needs_every_metric=html is not None or output_format == "csv")
    if html is not None:
        from retort.reports.html import write_comparison_report

        write_comparison_report(html.expanduser(), results, comparisons, by)
        typer.echo(f"Wrote {html}", err=True)

    if output_format == "terminal" and subset is None:  # the printed findings are about novel examples
        subsets = sorted(subsets, key=lambda name: name != "novel")
        for comparison in comparisons:
            _put_novel_first(comparison)
    if replies:
        grids = _reply_grids(comparisons, results, subset or "all", replies, sort)
    elif keys:
        grids = [grid for comparison in comparisons for grid in _slice_grids(comparison)]
    elif compact:
        grids = [*compact_grids(comparisons, subsets), *compact_conversation_grids(comparisons)]
    else:
        narrow = not metrics and output_format == "terminal" and Console().width < _WIDE_TERMINAL
        grids = [
            grid for part in with_conversations(comparisons) for grid in layout.score_grids(part, narrow)
        ]

    notes = list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))
    if output_format == "terminal":
        if not (replies or keys):
            print_findings(comparisons, Console())
            typer.echo()
        _print_tables(grids, notes, comparisons, by)
    elif output_format == "csv":
        typer.echo(formats.replies_csv(grids) if replies else formats.scores_csv(comparisons), nl=False)
        for note in notes:
            typer.echo(visible(note), err=True)
    else:
        typer.echo((formats.markdown if output_format == "markdown" else latex)(grids, notes), nl=False)


def _put_novel_first(comparison: "Comparison") -> None:
    """Move the table that has exactly the novel examples to the front. It may be `clean` or `all`."""
    sizes, tables = comparison.sizes, comparison.tables.items()
    comparison.tables = dict(sorted(tables, key=lambda table: sizes[table[0]] != sizes.get("novel")))


def _parse_renames(words: list[str]) -> dict[str, str]:
    pairs = [word.rpartition("=")[::2] for word in words]  # OLD itself may contain "="
    for word, pair in zip(words, pairs, strict=True):
        require(
            all(pair), "--name", word, "OLD=NEW, where OLD is a run folder, a row's label or a system's name"
        )
    return {old.strip(): new.strip() for old, new in pairs}


def _comma_separated(words: list[str]) -> list[str]:
    names = (name.strip().lower() for word in words for name in word.split(","))
    return list(dict.fromkeys(filter(None, names)))


def _choose_columns(comparisons: list["Comparison"], words: list[str]) -> None:
    from retort.reports.comparison import with_conversations
    from retort.reports.layout import measured_metrics

    names, comparisons = _comma_separated(words), with_conversations(comparisons)
    measured = {
        name.lower(): name
        for comparison in comparisons
        for rows in comparison.tables.values()
        for name in measured_metrics(comparison, rows)
    }
    for name in names:
        require_choice("--metrics", name, measured)
    for comparison in comparisons:
        comparison.named_metrics = [measured[name] for name in names]
        comparison.shown = [name for name in comparison.named_metrics if name in comparison.metrics]


def _choose_systems(comparisons: list["Comparison"], names: list[str]) -> None:
    """Apply `--system`. A name is a row's label, with or without its settings, or a system like `knn`."""
    from retort.reports.labels import is_called

    others = [
        (comparison, entry)
        for comparison in comparisons
        for entry in comparison.entries
        if entry is not comparison.against
    ]
    for name in names:
        matches = [
            (comparison, entry)
            for comparison, entry in others
            if is_called(entry, name) or entry.system == name
        ]
        if not matches:
            labels = "; ".join(dict.fromkeys(entry.label for _, entry in others))
            raise UserError(
                f"--system {name} is not a row that is tested against the --baseline. Those are: {labels}."
            )
        for comparison, entry in matches:
            if entry not in comparison.named_entries:
                comparison.named_entries.append(entry)


def _add_slices(
    comparisons: list["Comparison"], runs: list["Results"], keys: list[str], needs_every_metric: bool
) -> None:
    from retort.reports.headlines import chosen_metrics
    from retort.reports.slices import add_slices

    for comparison in comparisons:
        add_slices(
            comparison, runs, keys, comparison.shown if needs_every_metric else chosen_metrics(comparison)
        )


def _slice_grids(comparison: "Comparison") -> list["Grid"]:
    """Return the slice tables for --subset or, by default, for the first subset that gets findings."""
    from retort.reports.headlines import chosen_metrics, shown_subsets
    from retort.reports.slice_tables import slice_tables

    subsets = list(comparison.tables) if comparison.named_subset else shown_subsets(comparison)[:1]
    return [
        table.grid
        for key in comparison.slices
        for subset in subsets
        for table in slice_tables(comparison, key, subset, chosen_metrics(comparison))
    ]


def _reply_grids(
    comparisons: list["Comparison"], runs: list["Results"], subset: str, count: int, sort: str
) -> list["Grid"]:
    from retort.reports.headlines import chosen_metrics
    from retort.reports.reply_tables import reply_grids, widest_gap_grids

    grids = []
    for comparison in comparisons:
        if sort == "gap":
            grids += widest_gap_grids(comparison, runs, subset, count, chosen_metrics(comparison)[0])
        else:
            grids += reply_grids(comparison, runs, subset, count)
    return grids


def _print_tables(
    grids: list["Grid"], notes: list[str], comparisons: list["Comparison"], swept_key: str | None
) -> None:
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable
    from retort.reports.layout import merged_legends
    from retort.reports.sweeps import find_sweeps, sweep_bars

    console = Console()
    tables: list[RenderableType] = [TerminalTable(grid) for grid in grids]
    if swept_key:
        tables += [bars for sweep in find_sweeps(comparisons, swept_key) for bars in sweep_bars(sweep)]
    for table in tables:
        console.print(table)
        console.print()
    for note in [*merged_legends(grids), *notes]:
        console.print(plain(note, "dim"))
