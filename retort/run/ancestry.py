"""What a model has seen before its own run: the training data of the runs that it descends from."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Corpus, Dialogue
from retort.config.composition import read_config
from retort.run.folder import RunFolder

_PRETRAINED = "The pretrained model's own training data is unknown, so it may have seen even novel dialogues."
_LOST = "An ancestor run's training data is gone, so it is unknown whether the model saw the novel dialogues."
# Formats 1 and 2 kept none of an ancestor's data, and began a note thus if it was not the run's own.
_HAD_OTHER_DATA = "The model started from a run with other training data"


class Ancestry(NamedTuple):
    dialogues: list[Dialogue]
    notes: list[str]  # on what cannot be known


def with_ancestry(corpus: Corpus, pretrained: str | None) -> Corpus:
    """For a run that starts from `model.pretrained`."""
    dialogues, notes = _seen_by(pretrained, frozenset())
    return replace(corpus, earlier=dialogues, notes=[*corpus.notes, *notes])


def stored_corpus(folder: RunFolder) -> AuditedCorpus:
    """A run's corpus, audited against its ancestors' data even if the run itself was not."""
    corpus = AuditedCorpus.load(folder.corpus)
    if corpus.earlier is not None:
        return corpus
    dialogues, notes = _before(folder, corpus, frozenset())
    corpus = corpus.with_earlier(dialogues, read_config(folder.config)["data"]["leak_threshold"])
    return replace(corpus, notes=[*corpus.notes, *notes])


def notes_on_unknown_data(corpus: AuditedCorpus) -> list[str]:
    return [note for note in corpus.notes if note in (_PRETRAINED, _LOST)]


def _seen_by(pretrained: str | None, descendants: frozenset[Path]) -> Ancestry:
    if pretrained is None:
        return Ancestry([], [])
    folder = RunFolder(Path(pretrained).resolve())
    if not folder.record.is_file():
        return Ancestry([], [_PRETRAINED])
    if not folder.corpus.is_file() or folder.path in descendants:  # a later run may have taken its place
        return Ancestry([], [_LOST])
    corpus = AuditedCorpus.load(folder.corpus)
    dialogues, notes = _before(folder, corpus, descendants)
    if read_config(folder.config)["trainer"]["max_steps"] == 0:
        return Ancestry(dialogues, notes)
    # Additions were in its datastore only, which no descendant takes over.
    return Ancestry([*dialogues, *(own for own in corpus.splits["train"] if not own.added)], notes)


def _before(folder: RunFolder, corpus: AuditedCorpus, descendants: frozenset[Path]) -> Ancestry:
    if corpus.earlier is not None:
        return Ancestry(corpus.earlier, notes_on_unknown_data(corpus))
    pretrained = read_config(folder.config)["model"]["pretrained"]
    had_other_data = any(note.startswith(_HAD_OTHER_DATA) for note in folder.read_record()["data"]["notes"])
    if had_other_data and not RunFolder(Path(pretrained)).record.is_file():
        return Ancestry([], [_LOST])
    return _seen_by(pretrained, descendants | {folder.path.resolve()})
