"""The migration of a corpus whose leak flags came from an older audit, and of its entry in run.json.

The audit flags held-out dialogues that copy (leaked) or paraphrase training data. The other dialogues are
novel. A run's ancestors are the runs that its model was fine-tuned from, and their training data counts too.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from datamodules.audit.audited import LOST_DATA_NOTE, AuditedCorpus
from datamodules.dialogue import Dialogue
from datamodules.examples import DividedCorpus, TrainingLabels
from retort.config.values import Values
from retort.run.folder import RunFolder
from retort.run.origin import PRETRAINING_NOTE, describe_data, notes_on_unknown_data
from retort.run.run import Run
from retort_core.files import read_json

# Run formats 1 and 2 stored none of an ancestor's data. They added this note if that data was different.
_OTHER_DATA_NOTE = "The model started from a run with other training data"
# The wording of LOST_DATA_NOTE in run formats 3 and 4.
_OLD_LOST_DATA_NOTE = (
    "An ancestor run's training data is gone, so it is unknown whether the model saw the novel dialogues."
)

# Opens the run in a folder, or gives None if that run descends from the one that is being migrated.
OpenAncestor = Callable[[Path], Run | None]


def migrated_description(run: Run) -> Values:
    """Return run.json's migrated entries `data` and `labels`. This loads the corpus only for formats 1-3."""
    data = run.record["data"] | {"notes": _reworded(run.record["data"]["notes"])}
    if _had_other_data(run):
        data["hashes"] = {"earlier": None} | data["hashes"]
    if "contents" not in data and run.has_corpus:
        data["contents"] = describe_data(run.stored_corpus, run.config.data.turns)["contents"]
    if "labels" in run.record:
        return {"data": data}
    labels = TrainingLabels()
    if run.has_corpus and run.config.data.labels:
        labels = DividedCorpus(run.stored_corpus, run.config.data).training_labels
    return {"data": data, "labels": asdict(labels)}


def migrated_corpus(run: Run, open_ancestor: OpenAncestor, had_novel_flags: bool) -> AuditedCorpus:
    """Return the stored corpus with today's leak flags. `had_novel_flags` is false for run format 1."""
    stored, settings = run.stored_corpus, run.config.data
    corpus = replace(stored, notes=_reworded(stored.notes))
    if corpus.earlier is None:
        dialogues, notes = _ancestors_dialogues(run, open_ancestor)
        corpus = replace(
            corpus.with_earlier(dialogues, settings.leak_threshold), notes=[*corpus.notes, *notes]
        )
    corpus = corpus.reaudited(settings)
    if "fit" in run.stages or not run.folder.last_checkpoint.exists() or not had_novel_flags:
        return corpus
    # Training is unfinished. Keep the old validation flags, so that checkpoints are compared on the same
    # examples before and after it resumes.
    return replace(
        corpus,
        leaked=corpus.leaked | {"valid": stored.leaked["valid"]},
        paraphrases=corpus.paraphrases | {"valid": stored.paraphrases["valid"]},
    )


def notes_on_new_flags(run: Run, had_novel_flags: bool) -> list[str]:
    """Return a note on how many test dialogues the current audit moved to another subset, if any."""
    if not run.has_corpus:
        return []
    subsets = ["leaked", "novel"] if had_novel_flags else ["leaked"]
    old, new = run.stored_corpus, run.corpus
    differs = [old.in_subset("test", name) != new.in_subset("test", name) for name in subsets]
    if not (moved := sum(map(any, zip(*differs, strict=True)))):
        return []
    return [
        "The leak flags came from an older audit, so they were recomputed. "
        f"This moved {moved:,} of the test dialogues to another subset."
    ]


def _ancestors_dialogues(run: Run, open_ancestor: OpenAncestor) -> tuple[list[Dialogue], list[str]]:
    """Return the ancestors' training dialogues for a run of format 1 or 2, and notes on unknown data."""
    pretrained = run.values["model"]["pretrained"]
    if pretrained and _has_same_vocabulary(run.folder, RunFolder(Path(pretrained))):
        parent = open_ancestor(Path(pretrained))
        if parent is None or not parent.has_corpus:
            return [], [LOST_DATA_NOTE]
        return parent.seen_dialogues(), notes_on_unknown_data(parent.corpus)
    if _had_other_data(run):
        return [], [LOST_DATA_NOTE]
    return [], [PRETRAINING_NOTE] if pretrained else []


def _has_same_vocabulary(folder: RunFolder, other: RunFolder) -> bool:
    """Return whether two runs have the same vocabulary, as a run and its parent must.

    The parent's path comes from the run's config, which may be untrusted and name an unrelated run.
    """
    files = [
        run_folder.tokenizer / "tokenizer.json"
        for run_folder in (folder, other)
        if run_folder.record.is_file()
    ]
    vocabularies = [read_json(file)["model"] for file in files if file.is_file()]
    return len(vocabularies) == 2 and vocabularies[0] == vocabularies[1]


def _had_other_data(run: Run) -> bool:
    return any(note.startswith(_OTHER_DATA_NOTE) for note in run.record["data"]["notes"])


def _reworded(notes: list[str]) -> list[str]:
    return [LOST_DATA_NOTE if note == _OLD_LOST_DATA_NOTE else note for note in notes]
