"""What a model has seen before its own run: the training data of the runs that it descends from."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Corpus, Dialogue
from retort.run.folder import RunFolder

PRETRAINED = "The pretrained model's own training data is unknown, so it may have seen even novel dialogues."
LOST = "An ancestor run's training data is gone, so it is unknown whether the model saw the novel dialogues."


class Ancestry(NamedTuple):
    dialogues: list[Dialogue]
    notes: list[str]  # on what cannot be known


def with_ancestry(corpus: Corpus, pretrained: str | None) -> Corpus:
    """For a run that starts from `model.pretrained`."""
    dialogues, notes = seen_by(pretrained, frozenset())
    return replace(corpus, earlier=dialogues, notes=[*corpus.notes, *notes])


def notes_on_unknown_data(corpus: AuditedCorpus) -> list[str]:
    return [note for note in corpus.notes if note in (PRETRAINED, LOST)]


def seen_by(pretrained: str | None, descendants: frozenset[Path]) -> Ancestry:
    from retort.run.run import Run  # which asks this module for its own ancestry

    if pretrained is None:
        return Ancestry([], [])
    folder = RunFolder(Path(pretrained).resolve())
    if not folder.record.is_file():
        return Ancestry([], [PRETRAINED])
    if not folder.corpus.is_file() or folder.path in descendants:  # a later run may have taken its place
        return Ancestry([], [LOST])
    run = Run.open(folder.path)
    dialogues, notes = run.ancestry(descendants)
    if run.values["trainer"]["max_steps"] == 0:
        return Ancestry(dialogues, notes)
    # Additions were in its datastore only, which no descendant takes over.
    trained = [dialogue for dialogue in run.stored_corpus.splits["train"] if not dialogue.added]
    return Ancestry([*dialogues, *trained], notes)
