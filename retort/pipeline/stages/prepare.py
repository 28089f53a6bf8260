"""The stage that reads and audits the corpus, and stores it with the run."""

import logging
from dataclasses import asdict
from pathlib import Path

from datamodules.audit.audited import AuditedCorpus, limited
from datamodules.corpora.sources import matching_paths
from datamodules.dialogue import Corpus
from datamodules.divided import DividedCorpus
from retort.config.targets import read_corpus
from retort.reports.audit import first_examples
from retort.run.ancestry import with_ancestry
from retort.run.run import Run
from retort.run.scoring import describe_data
from retort.run.stage import Stage
from retort_core.files import content_hash, text_hash

log = logging.getLogger(__name__)


class Prepare(Stage):
    name = "prepare"
    # Raise it when a reader gives other dialogues. Earlier runs then resume from the corpus that they stored.
    revision = 2
    settings = ("data", "model.pretrained")
    splits = needs = ()
    writes = ("corpus.jsonl.gz",)
    is_final = True

    def __init__(self) -> None:
        self._hash: str | None = None
        self._corpus: Corpus | None = None

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        """A reader may take any of a folder's files, so the corpus is known by what it gives."""
        has_run, root = self.name in run.stages, run.config.data.root
        is_gone = has_run and root and not matching_paths(Path(root))  # and the run has its own copy
        if self._hash is None and not is_gone:
            corpus = limited(read_corpus(run.values, with_references=not has_run), run.config.data.limit)
            self._hash = text_hash("".join(AuditedCorpus(corpus.splits, {}, []).hashes.values()))
            self._corpus = None if has_run else corpus
        return {"data.root": self._hash} | references_hash(run.config.data.references)

    def result_hash(self, run: Run) -> str:
        return ""  # later stages name the splits that they read

    def run(self, run: Run) -> None:
        assert self._corpus is not None
        corpus, self._corpus, settings = self._corpus, None, run.config.data
        model = run.config.model
        audited = AuditedCorpus.audit(with_ancestry(corpus, model.pretrained, model.revision), settings)
        divided = DividedCorpus(audited, settings)
        if settings.name == "custom":
            log.info("%s", first_examples(divided.examples["train"]))
        sizes = ", ".join(f"{len(examples):,} {split}" for split, examples in divided.examples.items())
        tested, leaked, novel = (audited.in_subset("test", name).sum() for name in ("all", "leaked", "novel"))
        log.info(
            "Examples: %s. Of %d test dialogues, %d are leaked and %d are novel.",
            sizes,
            tested,
            leaked,
            novel,
        )
        audited.save(run.folder.corpus)
        run.update(data=describe_data(audited, settings.turns), labels=asdict(divided.training_labels))


def references_hash(path: str | None) -> dict[str, str | None]:
    return {"data.references": content_hash(Path(path))} if path and not Path(path).is_dir() else {}
