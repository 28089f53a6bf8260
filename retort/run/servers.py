"""The check that a run calls only servers that this user chose, as its model or as its partner.

A run's config.yaml names its servers, and a run may come from a stranger. So when this user starts a run, its
folder and URLs are recorded in the user's cache. A run that is not recorded there calls a server only if the
user gives that server's URL on the command line.
"""

import json
from collections.abc import Collection
from pathlib import Path

from retort.config.overrides import Overrides
from retort.config.values import Values, is_under
from retort.run.run import calls_server
from retort_core.errors import UserError
from retort_core.files import cache_folder, text_hash, write_text


def server_urls(values: Values) -> dict[str, str]:
    """Return the URL of each server that replies in a run with these settings, by its dotted key."""
    urls = {
        "model.url": values["model"]["url"] if calls_server(values) else None,
        "conversations.partner.url": values["conversations"]["partner"]["url"],
    }
    return {key: url for key, url in urls.items() if url}


def remember_servers(folder: Path, values: Values) -> None:
    """Record that the user chose any servers that the run in this folder calls."""
    for url in server_urls(values).values():
        write_text(_marker(folder, url), "")


def require_chosen_servers(
    folder: Path, values: Values, overrides: Overrides, groups: Collection[str] = ("model", "conversations")
) -> None:
    """Raise a UserError if these groups of the folder's config name a server that the user has not chosen."""
    for key, url in server_urls(values).items():
        if is_under(key, groups) and key not in overrides and not _marker(folder, url).is_file():
            raise UserError(
                f"The config in {folder} names a server, which would receive your dialogues and your "
                f"OPENAI_API_KEY. If you trust it, add {key}={url}"
            )


def _marker(folder: Path, url: str) -> Path:
    return cache_folder() / "servers" / text_hash(json.dumps([str(folder.expanduser().resolve()), url]))
