"""The partner of `conversations=partner`, as the stages see it, and the hashes that identify it."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from conf.schema import Config
from retort.config.targets import REPLYING_GROUPS
from retort.config.values import Values, flatten
from retort.run.fingerprint import portable_text, read_settings
from retort.run.folder import RunFolder
from retort.run.opening import open_run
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
    if not RunFolder(Path(path)).record.is_file():
        return {_RUN_KEY: content_hash(Path(path))}
    # A run's logs and scores may change without changing its replies, so hash only what the replies use.
    partner = open_run(Path(path))
    replying = ["seed", "decode", "trainer.precision", *REPLYING_GROUPS]
    if partner.uses_api:
        replying.append("model")
    splits = partner.record.get("data", {}).get("hashes", {})
    weights = content_hash(partner.folder.best_checkpoint)
    parts = [weights, splits.get("train"), _settings_besides_defaults(partner.values, replying)]
    return {_RUN_KEY: text_hash(json.dumps(parts, sort_keys=True))}


def partner_identity(run: Run) -> str | None:
    """Return a hash that is equal for runs with the same partner, or None for self-chat."""
    if run.config.conversations.name == "self":
        return None
    settings = _settings_besides_defaults(run.values, ["conversations.partner"])
    return text_hash(json.dumps(settings | partner_hashes(run), sort_keys=True))[:16]


def _settings_besides_defaults(values: Values, groups: Iterable[str]) -> Values:
    """Return the groups' settings without the defaults, so that a later release's settings change no hash."""
    defaults = flatten(asdict(Config()))
    settings = read_settings(values, groups)
    return {key: portable_text(value) for key, value in settings.items() if value != defaults.get(key)}
