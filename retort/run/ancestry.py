"""What a model has seen before its own run: the training data of the runs that it descends from."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from datamodules.audit.audited import LOST, AuditedCorpus
from datamodules.dialogue import Corpus, Dialogue
from retort.run.folder import RunFolder
from retort.run.origin import Origin
from retort_core.files import text_hash

if TYPE_CHECKING:
    from retort.run.run import Run

PRETRAINED = "The pretrained model's own training data is unknown, so it may have seen even novel dialogues."


class Ancestry(NamedTuple):
    dialogues: list[Dialogue]
    notes: list[str]  # on what cannot be known


def with_ancestry(corpus: Corpus, pretrained: str | None, revision: str | None = None) -> Corpus:
    """Add to the corpus what `model.pretrained` was trained on or, if that data is gone, its hash."""
    if pretrained is None:
        return corpus
    if _is_prepared(Path(pretrained)):
        origin, folders = origin_of(_opened(Path(pretrained))), [Path(pretrained)]
    elif exported := Origin.of_model(pretrained, revision):
        origin, folders = exported, exported.remembered_runs()
    else:
        return replace(corpus, notes=[*corpus.notes, PRETRAINED])
    for folder in folders:
        if _has_corpus(folder) and origin_of(_opened(folder)).training_hash == origin.training_hash:
            dialogues, notes = seen_by(str(folder), frozenset())
            return replace(corpus, earlier=dialogues, notes=[*corpus.notes, *notes])
    notes = [*corpus.notes, PRETRAINED] if origin.pretrained else corpus.notes
    return replace(corpus, notes=notes, lost_hash=origin.training_hash)


def origin_of(run: "Run") -> Origin:
    """Describe the run's training data from its record alone, since its corpus may be gone."""
    hashes, notes = run.record["data"]["hashes"], run.record["data"]["notes"]
    training_hash = hashes["train"]
    if run.has_seen_other_data:  # so that no single training split has this hash
        training_hash = text_hash(f"{training_hash} {hashes.get('earlier')}")
    return Origin(run.folder.path.resolve().name, training_hash, PRETRAINED in notes)


def notes_on_unknown_data(corpus: AuditedCorpus) -> list[str]:
    return [note for note in corpus.notes if note in (PRETRAINED, LOST)]


def seen_by(pretrained: str | None, descendants: frozenset[Path]) -> Ancestry:
    """Return all that the run in this folder and its ancestors trained on."""
    if pretrained is None:
        return Ancestry([], [])
    path = Path(pretrained).resolve()
    if not _has_corpus(path) or path in descendants:  # a later run may have taken its place
        return Ancestry([], [LOST])
    run = _opened(path)
    dialogues, notes = run.ancestry(descendants)
    if run.values["trainer"]["max_steps"] == 0 and not run.stored_corpus.inherits_train:
        return Ancestry(dialogues, notes)
    # Additions were in its datastore only, which no descendant takes over.
    trained = [dialogue for dialogue in run.stored_corpus.splits["train"] if not dialogue.added]
    return Ancestry([*dialogues, *trained], notes)


def _is_prepared(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.record.is_file() and "data" in folder.read_record()


def _has_corpus(path: Path) -> bool:
    return _is_prepared(path) and RunFolder(path).corpus.is_file()


def _opened(path: Path) -> "Run":
    from retort.run.opening import open_run  # which asks this module for its own ancestry

    return open_run(path)
