"""The settings under which a trained run is used again, and the code that they may import."""

from collections.abc import Collection
from pathlib import Path

from retort.config.composition import compose_config
from retort.config.overrides import Overrides
from retort.config.targets import require_leave_to_import
from retort.config.values import Values
from retort.run.folder import RunFolder


def reopened_config(
    folder: RunFolder, saved: Values, overrides: Overrides, config_dir: Path | None, runs: Collection[str]
) -> Values:
    """`runs` are the groups whose code the command runs, besides the method's if the generator needs that."""
    values = compose_config(overrides, config_dir, saved, imports=() if config_dir is None else runs)
    require_leave_to_import(values, [*runs, *["model"] * folder.has_own_generator], config_dir)
    return values
