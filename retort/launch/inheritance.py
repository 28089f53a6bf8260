"""The model and corpus that a new run inherits from a finished run (its parent), as in `retort eval`."""

from dataclasses import asdict

from retort.config.values import Values
from retort.launch.planning import Job
from retort.pipeline.runner import link, link_result
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.prepare import references_hash
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RunFolder
from retort.run.origin import describe_data

# The entries of run.json that describe the trained model.
_MODEL_RECORD_KEYS = (
    "own_generator",
    "model_commit",
    "has_reference_model",
    "precision",
    "training",
    "validation",
    "validation_tokens",
    "fixed_cuts",
)


def inherit(job: Job, folder: RunFolder) -> Values:
    """Link the parent's model and corpus into the folder, and return entries for the new run.json."""
    parent, references = job.parent, job.references
    assert parent is not None
    entries = {key: parent.record[key] for key in _MODEL_RECORD_KEYS if key in parent.record}
    link_result(Fit(parent.values), parent, folder.path)
    data, corpus = parent.record["data"], job.corpus or parent.corpus
    if corpus is parent.stored_corpus:
        link(parent.folder.corpus, folder.corpus)
    else:
        corpus.save(folder.corpus)
        run_notes = [note for note in data["notes"] if note not in parent.stored_corpus.notes]
        data = describe_data(corpus, job.values["data"]["turns"]) | {"notes": [*run_notes, *corpus.notes]}
    stages: Values = {name: parent.stages[name] for name in ("prepare", "fit")}
    if references:
        files = stages["prepare"]["files"] | Fingerprint.of({}, (), references_hash(references)).files
        stages["prepare"] = stages["prepare"] | {"files": files}
    labels = asdict(parent.training_labels)
    return entries | {"evaluates": str(parent.folder.path), "data": data, "labels": labels, "stages": stages}
