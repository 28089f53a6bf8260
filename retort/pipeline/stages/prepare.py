"""The stage that reads the corpus, finds leaked dialogues (the audit), and stores both with the run."""

import json
import logging
from dataclasses import asdict, replace
from pathlib import Path

from datamodules.audit.audited import AuditedCorpus, limited
from datamodules.corpora.sources import matching_paths
from datamodules.dialogue import PAIR_SPLITS, Corpus
from datamodules.examples import DividedCorpus
from datamodules.preferences import with_preferences
from datamodules.settings import SPLIT_TITLES
from retort.config.targets import further_references, read_dialogues, target_name
from retort.config.values import Values
from retort.messages import as_notice
from retort.reports.audit import first_examples
from retort.run.ancestry import with_ancestry
from retort.run.origin import describe_data
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.files import cache_folder, content_hash, text_hash

log = logging.getLogger(__name__)

_DOWNLOADABLE_BY_READER = {
    f"datamodules.corpora.{name}.read": name for name in ("dailydialog", "opensubtitles", "xdailydialog")
}
# These settings affect testing only, and not the training data.
TEST_KEYS = ("data.evaluate_on", "data.test_examples", "data.test_labels", "data.references")
# These `data` settings do not affect reading, so runs that differ only in them can share a cached corpus.
_USED_AFTER_READING = (
    *("evaluate_on", "test_examples", "labels", "test_labels", "label_dropout", "dedupe", "leak_threshold"),
    *("source_tokens", "future_tokens", "utterance_tokens", "batch_size", "batch_tokens", "device_tokens"),
    "preferences",
)


def unfetched_corpus(values: Values) -> str | None:
    """Return the corpus's name if Retort has not downloaded it yet."""
    name = _DOWNLOADABLE_BY_READER.get(target_name(values, "data"))
    if name and values["data"]["root"] is None and not any((cache_folder() / name).glob("*")):
        return name
    return None


class Corpora:
    """Reads and hashes corpora. The last one read is cached, since a study's runs usually share a corpus."""

    def __init__(self) -> None:
        self._latest: tuple[str, Corpus] | None = None
        self._hashes: dict[str, str] = {}

    @staticmethod
    def key(values: Values) -> str:
        """Return the settings that determine the corpus's dialogues, as text."""
        settings = {key: value for key, value in values["data"].items() if key not in _USED_AFTER_READING}
        return json.dumps(settings, sort_keys=True)

    def read(self, values: Values) -> Corpus:
        """Return the corpus, with the extra references of `data.references` if that is set."""
        corpus = self.dialogues(values)
        if values["data"]["references"]:
            return replace(corpus, references=further_references(values, corpus.splits["test"]))
        return corpus

    def hash(self, values: Values) -> str | None:
        """Hash the corpus's dialogues, or return None if the corpus is not on this machine.

        Hashing the files would avoid parsing them, but only the corpus reader knows which files it uses.
        """
        root = values["data"]["root"]
        if unfetched_corpus(values) or (root and not matching_paths(Path(root))):
            return None
        if (key := self.key(values)) not in self._hashes:
            corpus = AuditedCorpus(self.dialogues(values).splits, {}, [])
            self._hashes[key] = text_hash(
                "".join([*corpus.hashes.values(), *corpus.rejected_hashes.values()])
            )
        return self._hashes[key]

    def release(self) -> None:
        """Free the memory of the cached corpus."""
        self._latest = None

    def dialogues(self, values: Values) -> Corpus:
        """Return the corpus without the extra references of `data.references`."""
        if self._latest is None or self._latest[0] != self.key(values):
            corpus = read_dialogues(values)
            self._latest = self.key(values), limited(corpus, values["data"]["limit"])
        return self._latest[1]


class Prepare(Stage):
    name = "prepare"
    # Increment the revision when a corpus reader's output changes. Earlier runs then resume from their stored
    # corpus, without comparing it with the reader's new output.
    revision = 2
    splits = needs = ()
    writes = ("corpus.jsonl.gz",)
    is_never_redone = True

    def __init__(self) -> None:
        self.corpora = Corpora()

    def reads(self, values: Values) -> list[str]:
        reads = [*training_data_keys(values), "data.references", "model.pretrained"]
        if values["data"]["references"]:  # references are stored only for the tested examples
            reads.append("data.test_examples")
        return reads

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        hashes = {"data.root": self.corpora.hash(run.values)} | references_hash(run.config.data.references)
        if self.name in run.stages:
            self.corpora.release()
        return hashes | _preferences_hash(run.config.data.preferences)

    def tolerates(self, key: str, run: Run) -> bool:
        return key in TEST_KEYS

    def run(self, run: Run) -> None:
        corpus, settings = self.corpora.read(run.values), run.config.data
        self.corpora.hash(run.values)  # caches the hash of a corpus that was just downloaded
        self.corpora.release()
        model = run.config.model
        # The audit also covers the training data of any runs that the model is fine-tuned from.
        corpus = with_ancestry(with_preferences(corpus, settings), model.pretrained, model.revision)
        audited = AuditedCorpus.audit(corpus, settings)
        divided = DividedCorpus(audited, settings)
        if settings.name == "custom" or settings.preferences:
            training_examples = divided.examples[divided.split_of_pairs("train")]
            log.info("%s", first_examples(training_examples), extra=as_notice())
        _log_sizes(divided, settings.evaluate_on)
        audited.save(run.folder.corpus)
        run.update(data=describe_data(audited, settings.turns), labels=asdict(divided.training_labels))


def _log_sizes(divided: DividedCorpus, evaluated: str) -> None:
    """Log the number of examples in each split that the run uses, and the evaluated split's leaks."""
    used = dict.fromkeys(["train", "valid", evaluated, *map(divided.split_of_pairs, PAIR_SPLITS)])
    log.info("Examples: %s.", ", ".join(f"{len(divided.examples[split]):,} {split}" for split in used))
    total, leaked, novel = (
        divided.corpus.in_subset(evaluated, subset).sum() for subset in ("all", "leaked", "novel")
    )
    log.info(
        f"Of {total:,} {SPLIT_TITLES[evaluated]} dialogues, {leaked:,} nearly copy training data (leaked), "
        f"and {novel:,} neither copy nor paraphrase it (novel).",
        extra=as_notice(),
    )


def training_data_keys(values: Values) -> list[str]:
    """Return the dotted keys of the `data` settings that can affect training."""
    return [key for name in values["data"] if (key := f"data.{name}") not in TEST_KEYS]


def _preferences_hash(pattern: str | None) -> dict[str, str | None]:
    """Hash the files of `data.preferences`. The hash is None if they do not exist yet, as in a study."""
    if pattern is None:
        return {}
    hashes = [content_hash(path) or "" for path in matching_paths(Path(pattern))]
    return {"data.preferences": text_hash("".join(hashes)) if hashes else None}


def references_hash(path: str | None) -> dict[str, str | None]:
    return {"data.references": content_hash(Path(path))} if path and not Path(path).is_dir() else {}
