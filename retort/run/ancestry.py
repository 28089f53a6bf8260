"""The training data of a model's ancestors, which are the runs that it was fine-tuned from.

The leak audit needs this data, since a test dialogue is also leaked if an ancestor trained on it.
"""

from dataclasses import replace
from pathlib import Path

from datamodules.audit.audited import LOST_DATA_NOTE
from datamodules.dialogue import PAIR_SPLITS, Corpus
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.origin import PRETRAINING_NOTE, ExportSource, notes_on_unknown_data
from retort.run.run import Run
from retort_core.files import text_hash


def with_ancestry(corpus: Corpus, pretrained: str | None, revision: str | None = None) -> Corpus:
    """Attach the training data of `model.pretrained` to the corpus, or only its hash if the data is gone."""
    if pretrained is None:
        return corpus
    if _is_prepared(Path(pretrained)):
        origin, folders = origin_of(open_run(Path(pretrained))), [Path(pretrained)]
    elif exported := ExportSource.of_model(pretrained, revision):
        origin, folders = exported, exported.remembered_runs()
    else:
        return replace(corpus, notes=[*corpus.notes, PRETRAINING_NOTE])
    # Take the dialogues from the first of these runs that still has the model's training data.
    for run in map(open_run, filter(_is_prepared, folders)):
        if run.has_corpus and origin_of(run).training_hash == origin.training_hash:
            notes = [*corpus.notes, *notes_on_unknown_data(run.corpus)]
            return replace(corpus, earlier=run.seen_dialogues(), notes=notes)
    notes = [*corpus.notes, PRETRAINING_NOTE] if origin.pretrained else corpus.notes
    return replace(corpus, notes=notes, lost_hash=origin.training_hash)


def origin_of(run: Run) -> ExportSource:
    """Describe the run's training data from its record alone, since its corpus may be gone."""
    hashes, notes = run.record["data"]["hashes"], run.record["data"]["notes"]
    training_hash = hashes["train"]
    # If the run's ancestors trained on other dialogues, the hash must differ from the training split's.
    # Those dialogues are either hashed under `earlier`, or gone, in which case the run has LOST_DATA_NOTE.
    if "earlier" in hashes or LOST_DATA_NOTE in notes:
        training_hash = text_hash(f"{training_hash} {hashes.get('earlier')}")
    for part in (PAIR_SPLITS["train"], "rejected"):  # pairs and rejected replies are training data too
        if part in hashes:
            training_hash = text_hash(f"{training_hash} {hashes[part]}")
    return ExportSource(run.folder.path.resolve().name, training_hash, PRETRAINING_NOTE in notes)


def _is_prepared(path: Path) -> bool:
    """Return whether the path is a run that has finished reading and auditing its corpus."""
    folder = RunFolder(path)
    return folder.record.is_file() and "data" in folder.read_record()
