"""What makes a study's run the run that it is, on whichever machine it ran."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from retort.config.composition import compose_config
from retort.config.targets import imported, sections, source_file, target_name
from retort.config.values import Values, is_under
from retort.run.fingerprints import read_settings
from retort.run.folder import RunFolder
from retort.stages.fit import Fit
from retort_core.files import content_hash, text_hash, weights_hash
from retort_core.plugins import is_built_in

_PATH = "a path"


@dataclass(frozen=True)
class Identity:
    settings: dict[str, str]  # as JSON text, and with no path
    files: dict[str, str | None]  # by setting, a hash of the content. None if this machine lacks it

    @classmethod
    def of(cls, values: Values, others: dict[str, str | None]) -> "Identity":
        """`others` has the hashes of the corpus, and of any imported replies."""
        settings, files = read_settings(values, values), dict(others)
        del settings["data.root"]
        for key, value in settings.items():
            items = value if isinstance(value := json.loads(value), list) else [value]
            if items and all(isinstance(item, str) and os.path.isabs(item) for item in items):  # noqa: PTH117
                hashes: list[Any] = [_hash(Path(item)) for item in items]
                settings[key], files[key] = _PATH, "".join(hashes) if all(hashes) else None
        for section in sections(values):
            if not is_built_in(target_name(values, section)):
                for path in source_file(imported(values, section)).values():
                    files[f"{section}.code"] = _hash(path)
        return cls(settings, files)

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


@cache
def _defaults() -> dict[str, str]:
    values = compose_config({})
    return {key: value for key, value in read_settings(values, values).items() if key != "data.root"}


def _hash(path: Path) -> str | None:
    run = RunFolder(path)  # whose logs and report may change
    found = weights_hash(run.best_checkpoint if run.record.is_file() else path) or content_hash(path)
    return found and found[:12]
