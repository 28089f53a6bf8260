"""The fingerprint of a result: everything that it depends on, as plain data.

A result is reused when its fingerprint does not differ from the one that is wanted. Resuming, `retort eval`,
`retort add`, chat, studies and the grouping of seeds all follow this one rule.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from typing import Any

from conf.schema import NO_EFFECT, ROUNDING, Config
from retort.config.values import Values, flatten, is_under
from retort_core.files import text_hash

HASH_LENGTH = 12
TRAINING_DATA = "training_data"  # the label of all the text that a model and its ancestors trained on
ABSENT = "absent"  # the hash of a file that a finished stage did without, so that its arrival is a change
HIDDEN_PATH = '"<path '  # starts the text that replaces a path

# The corpus counts by its content alone, so a downloaded corpus equals a copy of it in `data.root`.
_UNCOUNTED = (*NO_EFFECT, *ROUNDING, "data.root")
# Seeds of one method may differ in these. `training_data` stands in for the whole corpus.
_NOT_OF_THE_METHOD = ("seed", "data.root", "data.references", "metrics")


@dataclass(frozen=True)
class Fingerprint:
    """What one stage's result depends on, or what several stages' results do.

    A fingerprint holds no path and no text of the corpus, so users can commit it. A hash that either side
    lacks is not compared. That covers a file that is gone, and the data of a stage that is only planned.

    Attributes:
        reads: The dotted keys and groups of the settings that count.
        settings: The values of those settings by dotted key, as JSON text.
        files: The content hashes of files outside the run, by label. A missing file has None.
        data: The hashes of what the run itself stored: the audited splits and the trained weights.
        revisions: The revision of each stage's code, by the stage's name.
    """

    reads: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)
    files: dict[str, str | None] = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        values: Values,
        reads: Iterable[str],
        files: Mapping[str, str | None] | None = None,
        data: Mapping[str, str] | None = None,
        revisions: Mapping[str, int] | None = None,
    ) -> "Fingerprint":
        """Make the fingerprint of work that reads these keys and groups of the settings `values`."""
        reads = list(dict.fromkeys(reads))
        return cls(
            reads,
            {key: portable_text(value) for key, value in read_settings(values, reads).items()},
            {label: found and found[:HASH_LENGTH] for label, found in (files or {}).items()},
            {part: found[:HASH_LENGTH] for part, found in (data or {}).items()},
            dict(revisions or {}),
        )

    @classmethod
    def merged(cls, parts: Iterable["Fingerprint"]) -> "Fingerprint":
        """Join the fingerprints of stages, in the order in which they ran.

        `retort eval` may test a model under other settings than fit had. The later stage's value then counts.
        """
        reads: dict[str, None] = {}
        whole = cls()
        for part in parts:
            reads |= dict.fromkeys(part.reads)
            whole.settings.update(part.settings)
            whole.files.update(
                {label: found or whole.files.get(label) for label, found in part.files.items()}
            )
            whole.data.update(part.data)
            whole.revisions.update(part.revisions)
        whole.reads.extend(reads)
        return whole

    @classmethod
    def recorded(cls, record: Values, *stages: str) -> "Fingerprint":
        """Return the fingerprint of these finished stages and all that they needed, from a run's record."""
        entries = record["stages"]
        names = with_needs({name: entry["needs"] for name, entry in entries.items()}, ["prepare", *stages])
        hashes = record.get("data", {}).get("hashes", {})
        training_data = "+".join(hashes[split][:8] for split in ("train", "earlier") if split in hashes)
        parts = [cls.from_json(entries[name]).as_read() for name in names]
        return cls.merged([*parts, cls(files={TRAINING_DATA: training_data or None})])

    def to_json(self) -> Values:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Values) -> "Fingerprint":
        """Read a fingerprint from `to_json`'s result, or from a stage's entry in run.json."""
        return cls(**{part.name: content[part.name] for part in fields(cls)})

    def as_read(self) -> "Fingerprint":
        """Return a copy without the settings that it records but has not read, as a migrated one may."""
        return replace(self, settings=read_settings(self.settings, self.reads))

    def has_read(self, key: str) -> bool:
        return is_under(key, self.reads) and not is_under(key, (*NO_EFFECT, *ROUNDING))

    def has_hashed(self, label: str) -> bool:
        return self.files.get(label) not in (None, ABSENT)

    def differences(self, earlier: "Fingerprint", ignoring: Collection[str] = ()) -> list[str]:
        """Name what has changed since `earlier`, among the things that this fingerprint reads.

        Args:
            earlier: The fingerprint of an existing result. It may cover more stages than this one.
            ignoring: The dotted keys and groups whose settings and files do not count.

        Returns:
            Phrases such as `optim.lr` and `the content of data.root`. With none, the result can be reused.
        """
        return list(self._differences(earlier, ignoring))

    def matches(self, earlier: "Fingerprint", ignoring: Collection[str] = ()) -> bool:
        """Return whether there are no `differences`. This stops at the first one."""
        return not any(self._differences(earlier, ignoring))

    def changed_settings(self, earlier: "Fingerprint") -> Iterator[str]:
        for key in self.settings | earlier.settings:
            # A setting that an earlier release lacked had its default there.
            old, new = (side.settings.get(key) or _defaults().get(key, "null") for side in (earlier, self))
            if old != new and self.has_read(key) and not (self._names_file(key) and earlier._names_file(key)):
                yield key

    def changed_files(self, earlier: "Fingerprint") -> Iterator[str]:
        for label, found in self.files.items():
            # An earlier release may have recorded fewer digits.
            if found and not found.startswith(earlier.files.get(label) or ""):
                yield label

    def _differences(self, earlier: "Fingerprint", ignoring: Collection[str]) -> Iterator[str]:
        for key in self.changed_settings(earlier):
            if not is_under(key, ignoring):
                yield key
        for label in self.changed_files(earlier):
            if not is_under(label, ignoring):
                yield f"the content of {label}"
        for part, found in self.data.items():
            if earlier.data.get(part, found) != found:
                yield f"the run's {part} data"
        for stage, revision in self.revisions.items():
            if earlier.revisions.get(stage, revision) != revision:
                yield f"Retort's {stage} stage"

    def _names_file(self, key: str) -> bool:
        """Return whether the setting is a path, so that the file's content counts in its place."""
        is_path = self.settings.get(key, "").startswith(HIDDEN_PATH)
        return is_path and (key in self.files or f"{key}[0]" in self.files)

    @property
    def digest(self) -> str:
        """A hash for grouping planned stages. Fingerprints with one digest have no differences."""
        settings = {key: text for key, text in self.settings.items() if not self._names_file(key)}
        return text_hash(json.dumps([settings, self.files, self.data, self.revisions], sort_keys=True))

    def is_same_method(self, other: "Fingerprint") -> bool:
        """Return whether two results are seeds of one method.

        The weights and the leak flags follow from the rest. Runs of different releases may be pooled.
        """
        one, two = (Fingerprint(side.reads, side.settings, side.files) for side in (self, other))
        return one.matches(two, self._per_seed) and two.matches(one, self._per_seed)

    @property
    def _per_seed(self) -> tuple[str, ...]:
        """The keys in which seeds may differ. Without a fit stage, the file of replies is the seed."""
        return _NOT_OF_THE_METHOD if "fit" in self.revisions else (*_NOT_OF_THE_METHOD, "model.file")

    def method_settings(self) -> dict[str, Any]:
        """Return what `is_same_method` compares, for labels. A file's content has the key `LABEL.hash`."""
        settings = {
            key: json.loads(text)
            for key, text in self.settings.items()
            if not (is_under(key, self._per_seed) or self._names_file(key))
        }
        if settings.get("exemplars.train") is False:  # every fit reads it, but it need not name a plain model
            del settings["exemplars.train"]
        for label, found in self.files.items():
            if found and label == TRAINING_DATA:
                settings[label] = found
            elif found and not is_under(label, self._per_seed):
                settings[f"{label}.hash"] = found[:8]
        return settings


def with_needs(needs: Mapping[str, Iterable[str]], stages: Iterable[str]) -> list[str]:
    """Return these stages and all that they need, in the order of `needs`. Unknown names are left out."""
    found, waiting = set(), list(stages)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += needs.get(name, ())
    return [name for name in needs if name in found]


def read_settings(values: Values, reads: Iterable[str]) -> Values:
    """Return, by dotted key, the settings under these keys and groups that can change a result."""
    counted, uncounted = (tuple(f"{key}." for key in keys) for keys in (reads, _UNCOUNTED))
    return {
        key: value
        for key, value in flatten(values).items()
        if f"{key}.".startswith(counted) and not f"{key}.".startswith(uncounted)
    }


def portable_text(value: Any) -> str:
    """Return a setting as JSON text, in which NaN equals itself. An absolute path becomes its hash."""
    text, items = json.dumps(value), value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and os.path.isabs(item) for item in items):  # noqa: PTH117
        return f'{HIDDEN_PATH}{text_hash(text)[:HASH_LENGTH]}>"'
    return text


@cache
def _defaults() -> dict[str, str]:
    return {key: json.dumps(value) for key, value in flatten(asdict(Config())).items()}
