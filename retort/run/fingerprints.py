"""All that a stage's result rests on. Equal fingerprints mean that the result can be reused."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING

from conf.schema import NO_EFFECT, ROUNDING
from retort.config.values import Values, flatten, is_under
from retort.run.stage import Stage
from retort_core.files import text_hash

if TYPE_CHECKING:
    from retort.run.run import Run


def read_settings(values: Values, reads: Iterable[str]) -> dict[str, str]:
    """By dotted key, the settings under these keys and groups that can change a result.

    Each is JSON text, in which an infinite or undefined number equals itself.
    """
    reads = list(reads)
    return {
        key: json.dumps(value)
        for key, value in flatten(values).items()
        if is_under(key, reads) and not is_under(key, (*NO_EFFECT, *ROUNDING))
    }


@dataclass(frozen=True)
class Inputs:
    revision: int
    settings: dict[str, str]
    files: dict[str, str | None]
    splits: dict[str, str]
    needs: dict[str, str]  # each one's fingerprint
    rounding: Values

    @classmethod
    def wanted(cls, stage: Stage, run: "Run", needs: Mapping[str, str]) -> "Inputs":
        """What the stage would read if it ran now."""
        rounding = {}
        if stage.rounds:
            rounding = {key: value for key, value in flatten(run.values).items() if key in ROUNDING}
            rounding |= {name: version(name) for name in ("torch", "transformers")}
            rounding["device"] = str(run.device).partition(":")[0]
        return cls(
            stage.revision,
            read_settings(run.values, reads_of(stage)),
            stage.file_hashes(run),
            {split: run.split_hashes[split] for split in stage.splits},
            dict(needs),
            rounding,
        )

    def recorded(self, stage: Stage, holder: "Run") -> "Inputs":
        """What it read in `holder`. Whatever that record lacks is taken from that run, or else from here."""
        entry = holder.stages[stage.name]
        settings = self.settings | entry.get("settings", {})
        files = entry.get("files", self.files)
        return Inputs(
            entry["revision"],
            {key: holder.setting_in(stage.name, key) for key in settings},
            {
                label: found and files.get(label) for label, found in self.files.items()
            },  # one that is gone is equal
            entry.get("splits") or {split: holder.split_hashes[split] for split in self.splits},
            {name: found or self.needs.get(name, "") for name, found in entry["needs"].items()},
            entry.get("rounding", {}),
        )

    def on_machine_of(self, other: "Inputs") -> "Inputs":
        """As if `other`'s machine and release had made it. A resume keeps what is finished on any."""
        return replace(self, revision=other.revision, rounding=other.rounding)

    @property
    def fingerprint(self) -> str:
        return text_hash(json.dumps(asdict(self), sort_keys=True))


def reads_of(stage: Stage) -> list[str]:
    shapes = [*["data.tasks"] * bool(stage.splits), *["data.test_examples"] * ("test" in stage.splits)]
    return [*(stage.settings or ()), *shapes]
