"""The config for reusing a finished run, and the checks on the code that this config may import."""

from collections.abc import Callable, Collection
from pathlib import Path

from retort.config.composition import compose_config
from retort.config.overrides import Overrides
from retort.config.targets import outside_code
from retort.config.values import Values, changed_keys, flatten
from retort.run.run import Run
from retort_core.errors import UserError


def reopened_config(
    run: Run, saved: Values, overrides: Overrides, config_dir: Path | None, groups: Collection[str]
) -> Values:
    """Return the saved config with the overrides applied.

    `groups` are the config groups, such as `rerank` or `metrics`, whose classes the command will import.

    The run may be untrusted, so importing its code requires --config-dir. Without --config-dir, calling a
    metric's server requires its URL among the overrides.
    """
    imports = () if config_dir is None else groups
    values = compose_config(overrides, config_dir, saved | {"config_dir": None}, imports)
    if config_dir is not None:
        return values
    if names := outside_code(values, [*groups, "model"] if run.has_own_generator else groups):
        skippable = dict.fromkeys(name.partition(".")[0] for name in names if not name.startswith("model."))
        raise UserError(
            f"This needs code from outside Retort: {', '.join(names)}. If you trust it, add --config-dir "
            f"with its folder (the run used {saved['config_dir'] or 'none, so any folder works'})."
            + "".join(f" To skip the {group} code, add {group}=none." for group in skippable)
        )
    for name, metric in values["metrics"].items() if "metrics" in groups else ():
        key, url = f"metrics.{name}.url", metric and metric.get("url")
        if url and key not in overrides:
            raise UserError(
                f"The run names a server, which would receive its dialogues and your OPENAI_API_KEY. If you "
                f"trust it, add {key}={url}. With metrics=none, nothing is sent."
            )
    return values


def refuse_changes(saved: Values, values: Values, may_change: Callable[[str], bool], reason: str) -> None:
    """Raise a UserError if a setting has changed, unless `may_change(key)` is true of its dotted key."""
    old, new = flatten(saved), flatten(values)
    if keys := [key for key in changed_keys(saved, values) if not may_change(key)]:
        changes = "; ".join(f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys)
        advice = " For other samples from the same model, set decode.seed." if "seed" in keys else ""
        raise UserError(f"{reason}: {changes}.{advice}")
