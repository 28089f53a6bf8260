"""Opening a finished run or an export so that it can reply, as in a chat or as another run's partner."""

from collections.abc import Mapping
from pathlib import Path

import torch

from retort.config.overrides import Overrides
from retort.config.targets import REPLYING_GROUPS
from retort.config.values import is_under
from retort.pipeline.devices import place_on, require_working
from retort.pipeline.runner import require_results
from retort.run.exports import ExportFolder, open_run_or_export
from retort.run.reopening import refuse_changes, reopened_config
from retort.run.run import Run
from retort.run.servers import require_chosen_servers
from retort.run.system import System, main_system, stages_of
from retort_core.errors import UserError, require_choice

# These settings affect only how a finished run replies, so the caller may override them.
_CHANGEABLE_SETTINGS = (*REPLYING_GROUPS, "decode", "trainer.precision", "data.device_tokens", "config_dir")
# With `model=api`, the caller may override these too.
_API_SETTINGS = tuple(f"model.{key}" for key in ("url", "instruction", "concurrency", "timeout", "retries"))


def open_for_replying(
    source: Path, overrides: Overrides, config_dir: Path | None, device: torch.device
) -> Run:
    """Open a run or an export with these overrides. It may use user code only if `config_dir` is given."""
    run = open_run_or_export(source)
    if not run.uses_api:
        run.require_stage("fit")
    run.values = reopened_config(run, run.saved, overrides, config_dir, REPLYING_GROUPS)
    # Replying never calls the partner of the run's own conversations.
    require_chosen_servers(run.folder.path, run.values, overrides, groups=["model"])
    changeable = (*_CHANGEABLE_SETTINGS, *_API_SETTINGS) if run.uses_api else _CHANGEABLE_SETTINGS
    reason = "These settings need a new run, from `retort eval`"
    refuse_changes(run.saved, run.values, lambda key: is_under(key, changeable), reason)
    place_on(run, device)
    require_working(device)
    return run


def checked_system(run: Run, systems: Mapping[str, System], name: str | None) -> System:
    """Return the named one of the run's systems, unloaded. Raise a UserError unless it can reply.

    If `name` is None, this is the model with all of its wrappers, such as kNN and a reranker.
    """
    name = name or main_system(systems)
    require_choice("The system", name, systems)
    for layer in systems[name].layers():
        if isinstance(run.folder, ExportFolder) and "train" in layer.splits:
            raise UserError(f"The system {layer.name} needs the training split, which an export lacks.")
        layer.check()
    require_results(run, stages_of(systems[name]))
    return systems[name]
