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
PUBLIC_TEXT = "public_text"  # cached in run.json, because earlier runs may be moved or replaced


def has_public_text(run: Run, descendants: tuple[Path, ...] = ()) -> bool:
    """Return whether this run, and each run that it builds on, read only corpora that Retort fetched.

    The answer is False when in doubt. A model can repeat its training text, so private data makes its replies
    private too. `descendants` lists the runs that the recursion has visited, to stop a cycle.
    """
    values, record = run.values, run.record
    if not _names_public_corpus(values["data"]) or record.get("data", {}).get("added_dialogues"):
        return False
    if PUBLIC_TEXT in record:
        return bool(record[PUBLIC_TEXT])
    # A run builds on the run whose model it tests (`evaluates`), or on the run that it fine-tunes.
    pretrained = values["model"]["pretrained"]
    if "evaluates" not in record and not (pretrained and Path(pretrained).is_absolute()):
        return True  # from scratch, or from the Hub
    with suppress(UserError):  # the earlier run is gone, or the weights have an unknown history
        earlier = open_run(Path(record.get("evaluates") or pretrained).resolve())
        is_replaced = "evaluates" in record and _training_hash(earlier.record) != _training_hash(record)
        if not is_replaced and earlier.folder.path not in descendants:
            return has_public_text(earlier, (*descendants, earlier.folder.path))
    return False


def _names_public_corpus(data: Values) -> bool:
    """Return whether Retort fetches the corpus. Files under data.root may be private in any format."""
    return data["reader"] in _PUBLIC_READERS and data["root"] is None and not data["references"]


def _training_hash(record: Values) -> str | None:
    return record.get("data", {}).get("hashes", {}).get("train")
