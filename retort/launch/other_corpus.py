"""`retort eval RUN data=...`: a run's model on the test split of another corpus."""

from dataclasses import replace

from datamodules.audit.audited import AuditedCorpus, limited
from datamodules.audit.terms import audit_language, only_in_language
from datamodules.dialogue import Corpus
from datamodules.examples import cut_splits
from retort.config.overrides import Overrides
from retort.config.targets import read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.run.origin import notes_on_unknown_data
from retort.run.run import Run
from retort_core.errors import UserError

# The `data` settings that do not change with the corpus, mostly because the model was trained with them.
_KEPT_DATA_KEYS = (
    *("labels", "test_labels", "label_dropout", "source_tokens", "future_tokens", "utterance_tokens"),
    *("dedupe", "batch_size", "batch_tokens", "device_tokens", "evaluate_on", "preferences"),
)
# This note marks a run that was tested on another corpus. Do not reword it: stored runs are searched for it.
_OTHER_CORPUS_NOTE = "The baselines and any datastore use that corpus too."


def corpus_overrides(overrides: Overrides) -> Overrides:
    """Return the overrides that describe another corpus, if any do. `data.references` defaults to null."""
    if not overrides.keys() & {"data", "data.root", "data.reader"}:
        return {}
    return {"data.references": "null"} | {
        key: value
        for key, value in overrides.items()
        if key.partition(".")[0] == "data" and key.removeprefix("data.") not in _KEPT_DATA_KEYS
    }


def is_tested_on_other_corpus(run: Run) -> bool:
    """Return whether the run's `data` settings describe another corpus than its model was trained on."""
    return any(note.endswith(_OTHER_CORPUS_NOTE) for note in run.record["data"]["notes"])


def refuse_other_validation_split(parent: Run, values: Values, data_overrides: Overrides) -> None:
    """Refuse `data.evaluate_on=valid` on another corpus, since the validation split stays the run's."""
    if (data_overrides or is_tested_on_other_corpus(parent)) and values["data"]["evaluate_on"] == "valid":
        raise UserError(
            "On another corpus, eval reads only the test split, so it needs data.evaluate_on=test. "
            "To choose settings on other dialogues, give data.root a file of those dialogues."
        )


def with_trained_settings(other_data: Values, values: Values) -> Values:
    """Return the config with the other corpus's `data` section, except for the keys in `_KEPT_DATA_KEYS`.

    `other_data` is the `data` section of the other corpus, and `values` is the config with the run's `data`.
    """
    data, tasks = other_data | {key: values["data"][key] for key in _KEPT_DATA_KEYS}, values["data"]["tasks"]
    if unknown := [task for task in data["tasks"] if task not in tasks]:
        raise UserError(
            f"The run was not trained for {unknown[0]}. Set data.tasks to some of {', '.join(tasks)}."
        )
    return values | {"data": data}


def with_other_test_split(parent: Run, values: Values) -> AuditedCorpus:
    """Return the run's corpus with the other test split, checked for leaks from all the training data."""
    stored, old, new = parent.corpus, parent.config.data, typed_config(values).data
    other = limited(read_corpus(values, for_testing=True), new.limit)
    cut_splits({"test": other.splits["test"]}, new)  # raises if a task has no examples
    turns = None if old.turns == new.turns else old.turns
    splits = {
        name: [replace(dialogue, turns=dialogue.turns or turns) for dialogue in stored.splits[name]]
        for name in stored.splits
    }
    test = other.splits["test"]
    # The leak check uses one language, which both corpora must have.
    language = audit_language([name for name in test[0].utterances if name in splits["train"][0].utterances])
    to_audit = {
        "train": only_in_language(language, splits["train"]),
        "valid": [],
        "test": only_in_language(language, test),
    }
    audited = AuditedCorpus.audit(Corpus(to_audit), replace(new, limit=None, dedupe=False))
    note = f"The model was trained on {old.name}. {_OTHER_CORPUS_NOTE}"
    corpus = AuditedCorpus(
        splits | {"test": test},
        stored.leaked | {"test": audited.leaked["test"]},
        [*other.notes, note, *notes_on_unknown_data(stored)],
        stored.paraphrases | {"test": audited.paraphrases["test"]},
        other.references,
        stored.earlier,
        inherits_train=stored.inherits_train,
    )
    in_other_languages = [
        dialogue for dialogue in splits["train"] if dialogue.added and set(dialogue.utterances) != {language}
    ]
    # `earlier` is the training data of the runs from which this model was fine-tuned.
    seen = [*(stored.earlier or []), *in_other_languages]
    corpus = corpus.with_leaks_from_pairs(new.leak_threshold, ["test"])
    return corpus.with_copies_of(seen, new.leak_threshold, ["test"]).without_unknown_novelty()
