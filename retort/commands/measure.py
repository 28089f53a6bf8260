"""`retort measure`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from retort.commands.train import ConfigDir
from retort.config.overrides import Overrides
from retort_core.errors import UserError


def measure(
    words: Annotated[
        list[str],
        typer.Argument(
            help="Finished run folders, and metrics=NAME (bleurt, bertscore, coherence or llm_judge).",
            metavar="RUN... [KEY=VALUE]...",
            show_default=False,
        ),
    ],
    config_dir: ConfigDir = None,
) -> None:
    """Add metrics to finished runs, by scoring their saved replies and conversations.

    Example: retort measure runs/a runs/b metrics=coherence metrics.coherence.judge=judges/dailydialog
    """
    from retort.config.overrides import parse_overrides

    # A word with "=" is a setting unless it is a folder, since a sweep's folder names contain "=".
    runs = [word for word in words if "=" not in word or Path(word).expanduser().is_dir()]
    if not runs:
        raise UserError("Name at least one run folder.")
    _measure(list(map(Path, runs)), parse_overrides([word for word in words if word not in runs]), config_dir)


def _measure(runs: list[Path], overrides: Overrides, config_dir: Path | None) -> None:
    from retort.config.composition import compose_config
    from retort.config.overrides import require_keys
    from retort.launch.measuring import measure_runs
    from retort.messages import quiet_libraries
    from retort.pipeline.stages.measure import conversation_scores
    from retort.reports.display import plain
    from retort.reports.formats import TerminalTable
    from retort.reports.layout import metric_grid
    from retort.run.score_notes import ungraded_notes

    require_keys(overrides, ["metrics"], "measure")
    values = compose_config(overrides, config_dir)
    if not values["metrics"]:
        raise UserError(
            "Say what to measure: metrics=bleurt, bertscore, coherence or llm_judge, or several with commas."
        )
    quiet_libraries()
    for run in measure_runs(runs, values):
        of_conversations = conversation_scores(values | {"conversations": run.run.values["conversations"]})
        added = [*values["metrics"], *(name for name, metric in of_conversations.items() if metric)]
        for name in dict.fromkeys(name for name in added if name in run.metrics["metrics"]):
            Console().print(TerminalTable(metric_grid(run, name)))
            if note := ungraded_notes(run.records).get(name):
                Console().print(plain(note, "yellow"))
