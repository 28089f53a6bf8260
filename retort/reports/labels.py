"""Short labels for the rows of a comparison's tables, such as `gpt + knn optim.lr=0.001`.

Each row is an `Entry`. Its label is its name, followed by the settings in which it differs from other rows.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from retort.config.values import Values
from retort.reports.entries import Entry
from retort.run.fingerprint import TRAINING_DATA
from retort.run.system import uses_run_model
from retort_core.errors import UserError

# These settings change what a score means, so labels show them even if the rows' names already differ.
ALWAYS_SHOWN = ("data.dedupe", "data.tasks", "data.limit")
_KEYS_IN_LABEL = 3
# These settings do not change which dialogues a run trains on. Most control batching or truncation.
_KEYS_NOT_AFFECTING_TRAINING_DATA = tuple(
    f"data.{key}"
    for key in (
        *("batch_size", "batch_tokens", "device_tokens", "labels", "test_labels", "label_dropout"),
        *("source_tokens", "future_tokens", "utterance_tokens", "references", "evaluate_on"),
    )
)


def system_name(system: str, model: str) -> str:
    """Name a system for readers, as in `gpt + knn`.

    A system that does not use the run's model, such as a baseline, keeps its name.
    """
    if not uses_run_model(system):
        return system
    return " + ".join([model, *(part for part in system.split("+") if part != "model")])


def default_name(system: str, settings: Values) -> str:
    return system_name(system, str(settings.get("model.name", "model")))


def affects_training_data(key: str) -> bool:
    """Return whether a setting can change the dialogues that a run trains on."""
    return key.startswith("data.") and key not in _KEYS_NOT_AFFECTING_TRAINING_DATA


def setting_text(value: Any) -> str:
    """Return a value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(setting_text, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def differing_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the keys that have more than one value among the entries that have them."""
    values: dict[str, set[str]] = {}
    for entry in entries:
        for key, value in entry.settings.items():
            values.setdefault(key, set()).add(setting_text(value))
    return [key for key, texts in values.items() if len(texts) > 1]


def add_details(entries: Sequence[Entry], always_shown: Sequence[str], roots: Mapping[Entry, str]) -> None:
    """Set each entry's `details` to the settings that distinguish it from entries of the same name.

    Args:
        entries: The rows of a table.
        always_shown: The keys to show whenever they differ among `entries`, even if the names differ too.
        roots: Each entry's `data.root`.
    """
    shown = [key for key in dict.fromkeys(always_shown) if key in differing_keys(entries)]
    for entry in entries:
        namesakes = [other for other in entries if other.name == entry.name]
        parts = {
            key: _setting_label(entry, key)
            for key in _distinguishing_keys(namesakes, shown)
            if key in entry.settings
        }
        # Show data.root instead of the training data's hash, because a path is easier to read. Keep the hash
        # if two entries have the same path but different data, since the path would not distinguish them.
        if TRAINING_DATA in parts:
            roots_and_hashes = {(roots[other], other.settings.get(TRAINING_DATA)) for other in namesakes}
            if len(roots_and_hashes) == len({root for root, _ in roots_and_hashes}):
                parts[TRAINING_DATA] = f"data.root={roots[entry]}"
        entry.details = " ".join(sorted(parts.values(), key=lambda part: not part.startswith("(")))


def _setting_label(entry: Entry, key: str) -> str:
    """Return one setting's part of a label. A `.name` goes in brackets, as in `tiny + knn (paper)`."""
    value, (group, _, option) = setting_text(entry.settings[key]), key.partition(".")
    if option != "name":
        return f"{key}={value}"
    return f"({value})" if entry.name.endswith(f" + {group}") else f"({group}={value})"


def _distinguishing_keys(namesakes: Sequence[Entry], shown: list[str]) -> list[str]:
    """Return the keys in which the entries differ or, if there are many, enough to tell them apart."""

    def count_distinct(keys: Sequence[str]) -> int:
        return len({tuple(repr(entry.settings.get(key, ...)) for key in keys) for entry in namesakes})

    every_key = dict.fromkeys(key for entry in namesakes for key in entry.settings)
    differing = [key for key in every_key if key not in shown and count_distinct([key]) > 1]
    hash_keys = [key for key in differing if key == TRAINING_DATA or key.endswith(".hash")]
    # Prefer a group's `.name`, then the keys of `ALWAYS_SHOWN`. Hashes come last.
    differing.sort(key=lambda key: (key in hash_keys, not key.endswith(".name"), key not in ALWAYS_SHOWN))
    keys = list(shown)
    # Two entries may have the same data settings and pretrained model, yet different training data, as when a
    # file was edited. Only the training data's hash shows that difference, so the label must include it.
    source_keys = [
        key for key in every_key if affects_training_data(key) or key.startswith("model.pretrained")
    ]
    if count_distinct([*source_keys, TRAINING_DATA]) > count_distinct(source_keys):
        keys.append(TRAINING_DATA)
    for key in differing:
        is_in_short_list = len(differing) <= _KEYS_IN_LABEL and key not in hash_keys
        if is_in_short_list or count_distinct([*keys, key]) > count_distinct(keys):
            keys.append(key)
    return keys


def is_called(entry: Entry, text: str) -> bool:
    """Return whether the user's text is the entry's label, name or default name, in any spacing or case."""
    names = text, entry.label, entry.name, default_name(entry.system, entry.settings)
    wanted, *known = (name.replace(" ", "").casefold() for name in names)
    return wanted in known


def rename(entries: Sequence[Entry], names: Mapping[str, str]) -> None:
    """Apply `--name OLD=NEW`. OLD is an entry's full label, a run folder, or a name without settings.

    Those three are tried in that order. For a folder, NEW replaces the model's name in each of that run's
    entries.
    """
    folders = {Path(old).expanduser().resolve(): old for old in names}
    labels, used = dict.fromkeys(entry.label for entry in entries), set()
    for entry in entries:
        paths = [run.path.resolve() for run in entry.runs if uses_run_model(entry.system)]
        named_folders = [folders[path] for path in paths if path in folders]
        used |= {entry.label, entry.name, *named_folders}
        if entry.label in names:
            entry.name, entry.details = names[entry.label], ""
        elif named_folders:
            entry.name, entry.details = system_name(entry.system, names[named_folders[0]]), ""
        elif entry.name in names:
            entry.name = names[entry.name]
    for old, new in names.items():
        if old not in used:
            raise UserError(
                f"--name {old}={new} matches no run and no row. The rows are: {'; '.join(labels)}."
            )
