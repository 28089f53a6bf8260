"""Hashes that identify a run's data, for run.json and for tracing an export back to its run.

An export is a model that `retort export` saved. Fine-tuning from an export needs its run's training data,
to find leaked test dialogues. An export may be shared, so it holds no corpus text and no path. The run's
path is stored in the user's cache instead, under the hash of its training data.
"""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from datamodules.audit.audited import HELD_OUT, LOST_DATA_NOTE, AuditedCorpus
from datamodules.dialogue import PAIR_SPLITS
from retort.config.values import Values
from retort_core.errors import UserError
from retort_core.files import atomic_path, cache_folder, read_json, text_hash

log = logging.getLogger(__name__)

PRETRAINING_NOTE = (
    "The pretrained model's own training data is unknown, so it may have seen even novel dialogues."
)
_ORIGIN_KEY = "retort"  # in the model's config.json, which is copied wherever the weights go


@dataclass(frozen=True)
class ExportSource:
    """The run that an export came from.

    Attributes:
        run: The name of the run's folder.
        training_hash: The hash of the training data of the run, and of any runs that it was fine-tuned from.
        pretrained: Whether the earliest of those runs started from a pretrained model with unknown data.
    """

    run: str
    training_hash: str
    pretrained: bool

    @classmethod
    def of_model(cls, pretrained: str, revision: str | None = None) -> "ExportSource | None":
        """Read the origin of a model folder or a downloaded Hub model. Only an export has one."""
        path = _config_on_disk(pretrained, revision)
        config = read_json(path) if path else None
        if not isinstance(config, dict) or _ORIGIN_KEY not in config:
            return None
        record = config[_ORIGIN_KEY]
        # The hash becomes a folder name in the cache, so reject values such as `../x` from an untrusted file.
        if not isinstance(record, dict) or not re.fullmatch("[0-9a-f]{64}", str(record.get("training_hash"))):
            raise UserError(f"{path} is damaged: its key {_ORIGIN_KEY!r} has no valid training_hash.")
        return cls(
            str(record.get("run")), str(record["training_hash"]), record.get("pretrained") is not False
        )

    def write_into(self, model_config: Any) -> None:
        setattr(model_config, _ORIGIN_KEY, asdict(self))

    def remember(self, run: Path) -> None:
        """Record in the cache that this run has the export's training data."""
        try:
            with atomic_path(self._cache_folder / text_hash(str(run))) as entry:
                entry.write_bytes(os.fsencode(run))
        except UserError as error:
            log.warning(
                "%s Runs that start from this export cannot be checked for leaks from %s.", error, run
            )

    def remembered_runs(self) -> list[Path]:
        """Return the run folders that `remember` recorded for this data. They may have changed since."""
        return [Path(os.fsdecode(entry.read_bytes())) for entry in sorted(self._cache_folder.glob("[!.]*"))]

    @property
    def _cache_folder(self) -> Path:
        return cache_folder() / "exports" / self.training_hash


def describe_data(corpus: AuditedCorpus, turns: str) -> Values:
    """Return run.json's entry `data`. Its `contents` holds a hash of each part that a stage may read.

    The parts are the splits, the extra `references`, `trained` (the training split without the dialogues from
    `retort add`) and `earlier` (the training data of the runs that the model was fine-tuned from). `turns` is
    the setting `data.turns`. `hashes` has the key `rejected` if the training split has rejected replies.
    """
    train = [dialogue for dialogue in corpus.splits["train"] if not dialogue.added]
    added = len(corpus.splits["train"]) - len(train)
    splits = corpus.splits | ({"trained": train} if added else {})
    # When a run is tested on another corpus, its own dialogues may carry their original `data.turns` in the
    # field `turns`. That field is cleared before hashing, so that their hashes match the original run's.
    without_turns = {
        name: [replace(dialogue, turns=None) if dialogue.turns else dialogue for dialogue in splits[name]]
        for name in splits
    }
    hashes = replace(corpus, splits=without_turns).hashes if added or train[0].turns else corpus.hashes
    parts: Values = {name: [hashes[name], splits[name][0].turns or turns] for name in splits}
    for name, dialogues in splits.items():  # a chat template writes the roles into the prompt
        parts[name] += [list(filter(None, (dialogue.roles for dialogue in dialogues)))]
    parts.setdefault("trained", parts["train"])
    parts |= {name: [*parts[name], digest] for name, digest in corpus.rejected_hashes.items()}
    # A stage that reads the training split also depends on the pairs of `data.preferences`.
    parts["train"] = [*parts["train"], *(parts[name] for name in PAIR_SPLITS.values() if name in parts)]
    parts |= {name: [*parts[name], corpus.leaked[name], corpus.paraphrases[name]] for name in HELD_OUT}
    parts |= {"references": corpus.references, "earlier": hashes.get("earlier")}
    rejected = {"rejected": corpus.rejected_hashes["train"]} if "train" in corpus.rejected_hashes else {}
    return {
        "hashes": corpus.hashes | rejected,
        "contents": {name: text_hash(json.dumps(part, sort_keys=True)) for name, part in parts.items()},
        "audit": corpus.audit_revision,
        "dialogues": {split: len(dialogues) for split, dialogues in corpus.splits.items()},
        "added_dialogues": added,
        "notes": corpus.notes,
    }


def notes_on_unknown_data(corpus: AuditedCorpus) -> list[str]:
    """Return the notes about unknown training data. Runs that are fine-tuned from this one repeat them."""
    return [note for note in corpus.notes if note in (PRETRAINING_NOTE, LOST_DATA_NOTE)]


def _config_on_disk(pretrained: str, revision: str | None) -> Path | None:
    """Find config.json in a local folder or the Hub cache, so that `retort audit` needs no network."""
    # Commands that only read runs should not wait for this import.
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if (local := Path(pretrained) / "config.json").is_file():
        return local
    with suppress(HFValidationError):  # raised if the name is not a Hub id
        if isinstance(cached := try_to_load_from_cache(pretrained, "config.json", revision=revision), str):
            return Path(cached)
    return None
