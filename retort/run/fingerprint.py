"""The fingerprint of a result, which lists everything that the result depends on.

A result is reused when its fingerprint matches the requested one. Resuming, `retort eval`, `retort add`,
chat, studies and the grouping of seeds all follow this rule.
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
TRAINING_DATA = "training_data"  # the label in `files` for the training data of a run and its ancestors
# The hash recorded for a file that was missing when a stage finished. Creating the file counts as a change.
ABSENT = "absent"
HIDDEN_PATH = '"<path '  # a fingerprint stores an absolute path as the JSON text "<path HASH>"
# In a study, the inputs of a row that this one builds on have names such as `model_from:optim.lr`.
ROLE_SEPARATOR = ":"

# No fingerprint holds these settings. NO_EFFECT changes no result, and ROUNDING changes only its rounding.
# `data.root` is a path, and the corpus is compared by content instead.
_IGNORED_SETTINGS = (*NO_EFFECT, *ROUNDING, "data.root")
# Runs that differ only in these keys count as seeds of one experiment. Their training data must still be
# equal, and is compared by the hash in `files[TRAINING_DATA]`.
_MAY_DIFFER_BETWEEN_SEEDS = ("seed", "data.root", "data.references", "metrics")


@dataclass(frozen=True)
class Fingerprint:
    """What one stage's result depends on, or what several stages' results do.

    A fingerprint holds no path and no text of the corpus, so users can commit it to git. A hash is compared
    only if both fingerprints have it. A deleted file has no hash, nor does the output of an unfinished stage.

    Attributes:
        reads: The dotted keys and groups of the settings that the result depends on.
        settings: The values of those settings by dotted key, as JSON text.
        files: The content hashes of files outside the run, by label, such as the key of the setting that
            names the file. A missing file has None or ABSENT.
        data: The hashes of what the run itself stored: the weights, and the splits with their flags for
            leaked and novel dialogues.
        revisions: The version number of each stage's code, by the stage's name.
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
        """Build the fingerprint of work that reads the keys and groups `reads` from `values`."""
        reads = list(dict.fromkeys(reads))
        return cls(
            reads,
            {key: portable_text(value) for key, value in read_settings(values, reads).items()},
            {label: digest and digest[:HASH_LENGTH] for label, digest in (files or {}).items()},
            {part: digest[:HASH_LENGTH] for part, digest in (data or {}).items()},
            dict(revisions or {}),
        )

    @classmethod
    def merged(cls, parts: Iterable["Fingerprint"]) -> "Fingerprint":
        """Merge the fingerprints of stages, given in the order in which they ran.

        If two stages disagree, the later stage's value is kept. They can disagree because `retort eval` may
        change a setting between training and testing.
        """
        reads: dict[str, None] = {}
        combined = cls()
        for part in parts:
            reads |= dict.fromkeys(part.reads)
            combined.settings.update(part.settings)
            combined.files.update(
                {label: digest or combined.files.get(label) for label, digest in part.files.items()}
            )
            combined.data.update(part.data)
            combined.revisions.update(part.revisions)
        combined.reads.extend(reads)
        return combined

    @classmethod
    def recorded(cls, record: Values, *stages: str) -> "Fingerprint":
        """Return the merged fingerprint of these finished stages and their dependencies, from run.json."""
        entries = record["stages"]
        names = with_needs({name: entry["needs"] for name, entry in entries.items()}, ["prepare", *stages])
        hashes = record.get("data", {}).get("hashes", {})
        train, rejected, earlier = ((hashes.get(key) or "")[:8] for key in ("train", "rejected", "earlier"))
        training_data = "+".join(filter(None, [train + rejected, earlier]))
        parts = [cls.from_json(entries[name]).as_read() for name in names]
        return cls.merged([*parts, cls(files={TRAINING_DATA: training_data or None})])

    def to_json(self) -> Values:
        return asdict(self)

    @classmethod
    def from_json(cls, content: Values) -> "Fingerprint":
        """Read a fingerprint from `to_json`'s result, or from a stage's entry in run.json."""
        return cls(**{part.name: content[part.name] for part in fields(cls)})

    def as_read(self) -> "Fingerprint":
        """Return a copy without the settings outside `reads`. Older run formats recorded those too."""
        return replace(self, settings=read_settings(self.settings, self.reads))

    def has_read(self, key: str) -> bool:
        """Return whether the result depends on the setting with this dotted key."""
        return is_under(key, self.reads) and not is_under(key, (*NO_EFFECT, *ROUNDING))

    def has_hashed(self, label: str) -> bool:
        """Return whether the file with this label existed and was hashed."""
        return self.files.get(label) not in (None, ABSENT)

    def differences(self, earlier: "Fingerprint", ignoring: Collection[str] = ()) -> list[str]:
        """List the inputs of this fingerprint that have changed since `earlier`.

        Args:
            earlier: The fingerprint of an existing result. It may cover more stages than this one.
            ignoring: The dotted keys and groups whose settings and files are not compared.

        Returns:
            Phrases such as `optim.lr` and `the content of data.root`. An empty list allows reuse.
        """
        return list(self._differences(earlier, ignoring))

    def matches(self, earlier: "Fingerprint", ignoring: Collection[str] = ()) -> bool:
        """Return whether there are no `differences`. This stops at the first one."""
        return not any(self._differences(earlier, ignoring))

    def changed_settings(self, earlier: "Fingerprint") -> Iterator[str]:
        for key in self.settings | earlier.settings:
            # A setting that was added to Retort after the run counts as having its default value.
            default = _defaults().get(_without_role(key), "null")
            old, new = (side.settings.get(key) or default for side in (earlier, self))
            if old != new and self.has_read(key) and not (self._is_path(key) and earlier._is_path(key)):
                yield key

    def changed_files(self, earlier: "Fingerprint") -> Iterator[str]:
        for label, digest in self.files.items():
            # An earlier release may have recorded fewer digits.
            if digest and not digest.startswith(earlier.files.get(label) or ""):
                yield label

    def _differences(self, earlier: "Fingerprint", ignoring: Collection[str]) -> Iterator[str]:
        for key in self.changed_settings(earlier):
            if not is_under(_without_role(key), ignoring):
                yield key
        for label in self.changed_files(earlier):
            if not is_under(_without_role(label), ignoring):
                yield f"the content of {label}"
        for part, digest in self.data.items():
            if earlier.data.get(part, digest) != digest:
                yield f"the run's {part} data"
        for stage, revision in self.revisions.items():
            if earlier.revisions.get(stage, revision) != revision:
                yield f"Retort's {stage} stage"

    def _is_path(self, key: str) -> bool:
        """Return whether the setting is a path, in which case the file's content is compared instead."""
        is_path = self.settings.get(key, "").startswith(HIDDEN_PATH)
        return is_path and (key in self.files or f"{key}[0]" in self.files)

    @property
    def digest(self) -> str:
        """A hash of the fingerprint. Two fingerprints with the same hash have no `differences`."""
        settings = {key: text for key, text in self.settings.items() if not self._is_path(key)}
        return text_hash(json.dumps([settings, self.files, self.data, self.revisions], sort_keys=True))

    def is_same_method(self, other: "Fingerprint") -> bool:
        """Return whether two results are the same experiment, apart from the training seed.

        Weights and leak flags are not compared, since the other inputs determine them. Revisions are not
        compared either, so runs from different releases can be pooled.
        """
        first, second = (Fingerprint(side.reads, side.settings, side.files) for side in (self, other))
        return first.matches(second, self._per_seed_keys) and second.matches(first, self._per_seed_keys)

    @property
    def _per_seed_keys(self) -> tuple[str, ...]:
        """The keys that may differ between seeds. Without training, each file of replies counts as a seed."""
        return (
            _MAY_DIFFER_BETWEEN_SEEDS
            if "fit" in self.revisions
            else (*_MAY_DIFFER_BETWEEN_SEEDS, "model.file")
        )

    def method_settings(self) -> dict[str, Any]:
        """Return what `is_same_method` compares, for naming the rows of a table.

        The hash of a file's content appears under the key `LABEL.hash`, such as `model.pretrained.hash`.
        """
        # A setting that was added to Retort after the run counts as having its default value.
        defaults = read_settings(_defaults(), self.reads)
        unrecorded = {key: text for key, text in defaults.items() if key not in self.settings}
        settings = {
            key: json.loads(text)
            for key, text in (self.settings | unrecorded).items()
            if not (is_under(_without_role(key), self._per_seed_keys) or self._is_path(key))
        }
        if settings.get("exemplars.train") is False:  # this default would clutter the name of every row
            del settings["exemplars.train"]
        settings.pop("data.evaluate_on", None)  # all rows of a table have the same split
        for label, digest in self.files.items():
            if digest and label == TRAINING_DATA:
                settings[label] = digest
            elif digest and not is_under(_without_role(label), self._per_seed_keys):
                settings[f"{label}.hash"] = digest[:8]
        return settings


def with_needs(needs: Mapping[str, Iterable[str]], stages: Iterable[str]) -> list[str]:
    """Return these stages and their dependencies, in the order of `needs`. Unknown names are skipped.

    `needs` maps each stage to the stages that it directly depends on.
    """
    visited, waiting = set(), list(stages)
    while waiting:
        if (name := waiting.pop()) not in visited:
            visited.add(name)
            waiting += needs.get(name, ())
    return [name for name in needs if name in visited]


def read_settings(values: Values, reads: Iterable[str]) -> Values:
    """Return, by dotted key, the settings under these keys and groups that can change a result."""
    wanted, ignored = (tuple(f"{key}." for key in keys) for keys in (reads, _IGNORED_SETTINGS))
    groups = {key.partition(".")[0] for key in wanted}  # flattening only these is faster
    in_groups = {key: value for key, value in values.items() if key.partition(".")[0] in groups}
    return {
        key: value
        for key, value in flatten(in_groups).items()
        if f"{key}.".startswith(wanted) and not f"{key}.".startswith(ignored)
    }


def portable_text(value: Any) -> str:
    """Return a setting as JSON text, or as a hash if it holds an absolute path. As text, NaN equals NaN."""
    text, items = json.dumps(value), value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and os.path.isabs(item) for item in items):  # noqa: PTH117
        return f'{HIDDEN_PATH}{text_hash(text)[:HASH_LENGTH]}>"'
    return text


def _without_role(name: str) -> str:
    return name.rpartition(ROLE_SEPARATOR)[2]


@cache
def _defaults() -> dict[str, str]:
    return {key: json.dumps(value) for key, value in flatten(asdict(Config())).items()}
