"""Fingerprints from what earlier releases recorded: runs' stages, studies' stamps and kept scores."""

import json

from retort.config.values import Values
from retort.run.fingerprint import HIDDEN_PATH, Fingerprint
from retort_core.moved_classes import with_current_names


def fingerprint_of_identity(identity: Values, kept_format: int) -> Fingerprint:
    """Convert the `identity` of kept scores of format 1 or 2, which covered a whole run."""
    settings = {key: _setting_text(text) for key, text in with_current_names(identity["settings"]).items()}
    reads = list(dict.fromkeys(key.partition(".")[0] for key in settings))
    return Fingerprint(reads, settings, dict(identity["files"]))


def _setting_text(text: str) -> str:
    """An identity had `a path`, or the hash of its text, in place of an absolute path."""
    try:
        json.loads(text)
    except ValueError:
        return f'{HIDDEN_PATH}{text}>"'
    return text
