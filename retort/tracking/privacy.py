"""The check of whether a run's dialogues and replies are public, and so may be uploaded by default."""

from contextlib import suppress
from pathlib import Path

from retort.config.values import Values
from retort.run.opening import open_run
from retort.run.run import Run
from retort_core.errors import UserError

_PUBLIC_READERS = [
    f"datamodules.corpora.{name}.read" for name in ("demo", "dailydialog", "xdailydialog", "opensubtitles")
]
# The key under which run.json caches `has_public_text`. That result depends on earlier runs, which may later
# be moved or replaced.
PUBLIC_TEXT = "public_text"


def has_public_text(run: Run, visited: tuple[Path, ...] = ()) -> bool:
    """Return whether this run, and each run that it builds on, read only corpora that Retort fetched.

    The answer is False when in doubt. A model can repeat its training text, so private data makes its replies
    private too. `visited` lists the runs that the recursion has already opened, to stop a cycle.
    """
    values, record = run.values, run.record
    if not _uses_public_corpus(values["data"]) or record.get("data", {}).get("added_dialogues"):
        return False
    if PUBLIC_TEXT in record:
        return bool(record[PUBLIC_TEXT])
    # A run builds on the run whose model it tests (`evaluates`), or on the run that it fine-tunes.
    pretrained = values["model"]["pretrained"]
    if "evaluates" not in record and not (pretrained and Path(pretrained).is_absolute()):
        return True  # from scratch, or from the Hub
    with suppress(UserError):  # the earlier run is gone, or the weights are not from a Retort run
        earlier = open_run(Path(record.get("evaluates") or pretrained).resolve())
        is_replaced = "evaluates" in record and _training_hash(earlier.record) != _training_hash(record)
        if not is_replaced and earlier.folder.path not in visited:
            return has_public_text(earlier, (*visited, earlier.folder.path))
    return False


def _uses_public_corpus(data: Values) -> bool:
    """Return whether Retort fetches the corpus. A user's files may be private, whatever their reader."""
    has_user_files = data["root"] is not None or data["references"] or data["preferences"]
    return data["reader"] in _PUBLIC_READERS and not has_user_files


def _training_hash(record: Values) -> str | None:
    return record.get("data", {}).get("hashes", {}).get("train")
