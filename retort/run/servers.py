"""The check that a run with `model=api` calls only a server that this user chose.

A run's config.yaml names its server, and a run may come from a stranger. So when this user starts a run, its
folder and URL are recorded in the user's cache. A run that is not recorded there calls its server only if
the user gives `model.url` on the command line.
"""

import json
from pathlib import Path

from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.run.run import calls_server
from retort_core.errors import UserError
from retort_core.files import cache_folder, text_hash, write_text


def remember_server(folder: Path, values: Values) -> None:
    """If the run in this folder calls a server, record that the user chose that server."""
    if calls_server(values):
        write_text(_marker(folder, values["model"]["url"]), "")


def require_chosen_server(folder: Path, values: Values, overrides: Overrides) -> None:
    """Raise a UserError if the config from this folder names a server that the user has not chosen."""
    url = values["model"]["url"] if calls_server(values) else None
    if url and "model.url" not in overrides and not _marker(folder, url).is_file():
        raise UserError(
            f"The config in {folder} names a server, which would receive your dialogues and your "
            f"OPENAI_API_KEY. If you trust it, add model.url={url}"
        )


def _marker(folder: Path, url: str | None) -> Path:
    return cache_folder() / "servers" / text_hash(json.dumps([str(folder.expanduser().resolve()), url]))
