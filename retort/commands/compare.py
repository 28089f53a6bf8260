"""`retort compare`: runs side by side, with intervals and paired tests."""

import re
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

FORMATS = ("terminal", "markdown", "latex", "csv")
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
    by: Annotated[str | None, typer.Option(help="Plot scores against this setting.", metavar="KEY")] = None,
    output_format: Annotated[
        str, typer.Option("--format", help=f"The tables' format: {', '.join(FORMATS)}.")
    ] = "terminal",
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    replies: Annotated[
        int, typer.Option(help="Print the replies to this many examples, instead of scores.")
    ] = 0,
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
    from retort.reports.compact import compact_grids
    from retort.reports.latex import latex
    from retort.reports.runs import compare_runs, open_results
    from retort.reports.summary import print_findings
    from retort.reports.sweeps import require_swept

    require_choice("--format", output_format, FORMATS)
    require(replies >= 0, "--replies", replies, "0 or more")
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
    if html is not None:
        from retort.reports.html import write_comparison_report

        write_comparison_report(html.expanduser(), results, comparisons, by)
        typer.echo(f"Wrote {html}", err=True)

    notes = list(dict.fromkeys(note for comparison in comparisons for note in comparison.notes))
    if output_format == "terminal" and subset is None:  # the printed findings are about novel examples
        subsets = sorted(subsets, key=lambda name: name != "novel")
        for comparison in comparisons:
            _put_novel_first(comparison)
    if replies:
        grids = [
            grid
            for comparison in comparisons
            for grid in layout.reply_grids(comparison, results, subset or "all", replies)
        ]
    elif compact:
        grids = compact_grids(comparisons, subsets)
    else:
        narrow = not metrics and output_format == "terminal" and Console().width < _WIDE_TERMINAL
        grids = [grid for comparison in comparisons for grid in layout.score_grids(comparison, narrow)]

    if output_format == "terminal":
        if not replies:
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
    """Move the table of novel examples to the front, or else a wider table with the same examples."""
    sizes, tables = comparison.sizes, comparison.tables.items()
    comparison.tables = dict(sorted(tables, key=lambda table: sizes[table[0]] != sizes.get("novel")))


def _parse_renames(words: list[str]) -> dict[str, str]:
    pairs = [word.rpartition("=")[::2] for word in words]  # a label or a sweep's folder may hold = itself
    for word, pair in zip(words, pairs, strict=True):
        require(
            all(pair), "--name", word, "OLD=NEW, where OLD is a run folder, a row's label or a system's name"
        )
    return {old.strip(): new.strip() for old, new in pairs}


def _choose_columns(comparisons: list["Comparison"], words: list[str]) -> None:
    from retort.reports.layout import measured_metrics

    names = list(
        dict.fromkeys(name.strip().lower() for word in words for name in word.split(",") if name.strip())
    )
    measured = {
        name.lower(): name
        for comparison in comparisons
        for rows in comparison.tables.values()
        for name in measured_metrics(comparison, rows)
    }
    for name in names:
        require_choice("--metrics", name, measured)
    for comparison in comparisons:
        comparison.shown = comparison.named_metrics = [measured[name] for name in names]


def _print_tables(
    grids: list["Grid"], notes: list[str], comparisons: list["Comparison"], swept_key: str | None
) -> None:
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable
    from retort.reports.sweeps import find_sweeps, sweep_bars

    console = Console()
    tables: list[RenderableType] = [TerminalTable(grid) for grid in grids]
    if swept_key:
        tables += [bars for sweep in find_sweeps(comparisons, swept_key) for bars in sweep_bars(sweep)]
    for table in tables:
        console.print(table)
        console.print()
    # The tables' legends share most of their sentences, so print each sentence once.
    legend = (sentence for grid in grids if grid.legend for sentence in re.split(r"(?<=\.) ", grid.legend))
    for note in [*dict.fromkeys(legend), *notes]:
        console.print(plain(note, "dim"))
