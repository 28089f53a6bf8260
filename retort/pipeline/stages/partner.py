"""The partner, which is the other speaker with `conversations=partner`, and the hashes that identify it."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from conf.schema import Config
from retort.config.targets import REPLYING_GROUPS
from retort.config.values import Values, flatten
from retort.pipeline.stages.fit import Fit
from retort.run.exports import ExportFolder
from retort.run.fingerprint import portable_text, read_settings
from retort.run.run import Run
from retort.run.system import System
from retort_core.files import content_hash, text_hash

_RUN_KEY = "conversations.partner.run"


def partner_of(run: Run) -> System:
    """Return the run's partner, which is not loaded yet. Raise a UserError if it cannot reply."""
    return run.cached(run.partner_factory)


def partner_hashes(run: Run) -> dict[str, str | None]:
    """Hash the partner's run or export for a stage's fingerprint. The hash is None if the folder is gone."""
    if (path := run.config.conversations.partner.run) is None:
        return {}
    if not Path(path).exists():
        return {_RUN_KEY: None}
    partner = partner_of(run)
    is_export = isinstance(partner.run.folder, ExportFolder)
    stored = content_hash(Path(path)) if is_export else _inputs_of_replies(partner.run)
    # These files lie outside the folder: any code of the user's, and the files that the options name.
    files = {label: content_hash(file) for layer in partner.layers() for label, file in layer.files.items()}
    return {_RUN_KEY: text_hash(json.dumps([stored, files], sort_keys=True))}


def _inputs_of_replies(run: Run) -> Values:
    """Return what a finished run's replies depend on, which excludes files such as its logs and scores."""
    groups = ["seed", "decode", "data.tasks", "trainer.precision", *REPLYING_GROUPS]
    if run.uses_api:
        groups.append("model")
    return {
        "model": Fit(run.values).result_hash(run) if run.has_model else None,
        "train": run.record.get("data", {}).get("hashes", {}).get("train"),
        "settings": _settings_besides_defaults(run.values, groups),
    }


def partner_identity(run: Run) -> str | None:
    """Return a hash that is equal for runs with the same partner, or None for self-chat."""
    if run.config.conversations.name == "self":
        return None
    settings = _settings_besides_defaults(run.values, ["conversations.partner"])
    return text_hash(json.dumps(settings | partner_hashes(run), sort_keys=True))[:16]


def _settings_besides_defaults(values: Values, groups: Iterable[str]) -> Values:
    """Return the groups' non-default settings, so that a setting added by a later release changes no hash."""
    defaults = flatten(asdict(Config()))
    settings = read_settings(values, groups)
    return {key: portable_text(value) for key, value in settings.items() if value != defaults.get(key)}
