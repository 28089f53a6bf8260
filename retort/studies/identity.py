"""What makes a study's run the run that it is, on whichever machine it ran."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from retort.config.composition import compose_config
from retort.config.paths import path_settings
from retort.config.sources import source_files
from retort.config.targets import CODE_GROUPS, imported, schema_of, sections, target_name
from retort.config.typed import own_keys
from retort.config.values import Values, is_under
from retort.pipeline.stages.fit import Fit
from retort.run.fingerprints import read_settings
from retort.run.folder import RunFolder
from retort_core.files import content_hash, text_hash, weights_hash
from retort_core.plugins import is_built_in

_PATH = "a path"
_OF_THE_MACHINE = (
    "data.root",
    *(f"metrics.llm_judge.{key}" for key in ("url", "concurrency", "timeout", "retries")),
)


@dataclass(frozen=True)
class Identity:
    settings: dict[str, str]  # as JSON text, and with no path
    files: dict[str, str | None]  # by setting, a hash of the content. None if this machine lacks it

    @classmethod
    def of(cls, values: Values, others: dict[str, str | None]) -> "Identity":
        """`others` has the hashes of the corpus, and of any imported replies."""
        settings, named = _settings(values)
        files = dict(others)
        for key, paths in named.items():
            hashes: list[Any] = list(map(_hash, paths))
            files[key] = "".join(hashes) if all(hashes) else None
        for section in sections(values):
            if not is_built_in(target_name(values, section)):
                sources = source_files(imported(values, section)).values()
                files[f"{section}.code"] = text_hash(json.dumps(list(map(_hash, sources))))[:12]
        return cls(settings, files)

    def changes_from_config(self, saved: Values) -> list[str]:
        """In its settings alone, from the config in a run's folder."""
        return self.changes_from(Identity(_settings(saved)[0], {}))

    def changes_from(self, earlier: "Identity") -> list[str]:
        """A setting that one side's release lacks has had its default there."""
        old, new = (_defaults() | one.settings for one in (earlier, self))
        unread = [key for key in old.keys() ^ new.keys() if (old | new)[key] == "null"]
        settings = [key for key in old | new if old.get(key) != new.get(key) and key not in unread]
        files = [
            key for key, found in self.files.items() if found and earlier.files.get(key) not in (None, found)
        ]
        return [*settings, *(f"the content of {key}" for key in files)]

    def of_fit(self, values: Values) -> str:
        """Equal for runs that train the same model."""
        reads, unread = Fit(values).settings, ["data.test_examples"] * (values["data"]["references"] is None)
        # Validation's replies then only draw curves. A user's code might train on them.
        is_plain = is_built_in(target_name(values, "model")) and not values["callbacks"]
        if is_plain and values["trainer"]["monitor"] == "perplexity":
            unread += ["metrics", *(f"decode.{key}" for key in values["decode"] if key != "max_tokens")]
        parts = [
            {key: value for key, value in part.items() if is_under(key, reads) and not is_under(key, unread)}
            for part in (self.settings, self.files)
        ]
        return text_hash(json.dumps(parts, sort_keys=True))


def _settings(values: Values) -> tuple[dict[str, str], dict[str, list[Path]]]:
    """With no path. Then the paths, by setting."""
    settings = {key: one for key, one in read_settings(values, values).items() if key not in _OF_THE_MACHINE}
    paths = path_settings(values, {section: schema_of(values, section) for section in sections(values)})
    named = {}
    for key, text in settings.items():
        items = value if isinstance(value := json.loads(text), list) else [value]
        if not items or not all(isinstance(item, str) for item in items):
            continue
        is_absolute = all(map(os.path.isabs, items))
        if is_absolute and key in paths:
            settings[key], named[key] = _PATH, list(map(Path, items))
        elif is_under(key, CODE_GROUPS) and key.rpartition(".")[2] not in own_keys(key.rpartition(".")[0]):
            # An option that is any text may name a file too.
            settings[key] = text_hash(text)[:12] if is_absolute else text
            named |= {key: list(map(Path, items))} if all(map(os.path.isfile, items)) else {}
    return settings, named


@cache
def _defaults() -> dict[str, str]:
    return _settings(compose_config({}))[0]


def _hash(path: Path) -> str | None:
    run = RunFolder(path)  # whose logs and report may change
    found = weights_hash(run.best_checkpoint if run.record.is_file() else path) or content_hash(path)
    return found and found[:12]
