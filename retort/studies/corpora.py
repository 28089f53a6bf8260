"""The corpora of a study's rows, and what tells one from another."""

import json
from pathlib import Path

from datamodules.audit.audited import AuditedCorpus, limited
from datamodules.corpora.sources import matching_paths
from datamodules.dialogue import Corpus
from retort.config.targets import read_corpus, target_name
from retort.config.values import Values
from retort_core.files import cache_folder, text_hash

_DOWNLOADED = {
    f"datamodules.corpora.{name}.read": name for name in ("dailydialog", "opensubtitles", "xdailydialog")
}


def unfetched_corpus(values: Values) -> str | None:
    name = _DOWNLOADED.get(target_name(values, "data"))
    return (
        name
        if name and values["data"]["root"] is None and not any((cache_folder() / name).glob("*"))
        else None
    )


class Corpora:
    """Rows mostly follow each other on one corpus, so the latest is kept."""

    def __init__(self) -> None:
        self._latest: tuple[str, Corpus] | None = None
        self._hashes: dict[str, str] = {}

    @staticmethod
    def key(values: Values) -> str:
        return json.dumps(values["data"], sort_keys=True)

    def read(self, values: Values) -> Corpus:
        if self._latest is None or self._latest[0] != self.key(values):
            self._latest = self.key(values), limited(read_corpus(values), values["data"]["limit"])
        return self._latest[1]

    def hash(self, values: Values) -> str | None:
        """None for a corpus that this machine lacks."""
        root = values["data"]["root"]
        if unfetched_corpus(values) or (root and not matching_paths(Path(root))):
            return None
        if (key := self.key(values)) not in self._hashes:
            hashes = AuditedCorpus(self.read(values).splits, {}, []).hashes
            self._hashes[key] = text_hash("".join(hashes.values()))[:12]
        return self._hashes[key]
