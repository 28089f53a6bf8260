"""Opening the runs that a command names."""

from collections.abc import Iterable
from pathlib import Path

from retort.config.targets import make_metrics
from retort.run.opening import open_run
from retort.run.results import Results


def open_results(paths: Iterable[Path], config_dir: Path | None = None) -> list[Results]:
    """A folder that is named twice counts once. With `config_dir`, metrics get their own formulas."""
    unique: dict[Path, Path] = {}
    for path in paths:
        unique.setdefault(path.expanduser().resolve(), path)
    found = [open_run(path).results for path in unique.values()]
    for results in found if config_dir else ():
        formulas = {
            name: one["settings"] for name, one in results.extra_metrics.items() if not one["is_mean"]
        }
        results.code = make_metrics(
            {"metrics": formulas, "config_dir": str(Path(config_dir or "").expanduser().resolve())}
        )
    return found
