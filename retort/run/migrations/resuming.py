"""Config adjustments for resuming a run that an earlier release began."""

from retort import __version__
from retort.config import targets
from retort.config.composition import with_typed_options
from retort.config.overrides import Overrides, unquoted
from retort.config.values import Values
from retort.run.run import Run

_NAMED_GROUPS = ("data", "model", "lora", "knn", "exemplars", "rerank")


def without_repeated_groups(run: Run, overrides: Overrides) -> Overrides:
    """Drop overrides such as `model=hdld` that name the same preset as the run's saved config.

    Applying such an override would load today's preset, whose values may differ from the saved ones.
    """
    if run.record.get("versions", {}).get("retort") == __version__:
        return overrides
    names = {group: run.saved[group]["name"] for group in _NAMED_GROUPS}
    names["experiment"] = run.saved["experiment_name"]
    return {key: value for key, value in overrides.items() if names.get(key) != unquoted(value)}


def with_newer_options(saved: Values, values: Values) -> Values:
    """Return the saved config with defaults for the options that were added after it was saved."""
    sections = [
        section
        for section in targets.sections(values, ("data", "model"))
        if targets.target_name(saved, section) == targets.target_name(values, section)
        and targets.option_values(saved, section) != targets.option_values(values, section)
    ]
    return with_typed_options(saved | {"config_dir": values["config_dir"]}, sections)
