"""The job of `retort import`: a run whose `model` system is another tool's replies."""

from pathlib import Path

from datamodules.audit.audited import AuditedCorpus
from datamodules.divided import DividedCorpus
from datamodules.example_files import ExampleFile, named
from datamodules.examples import Examples
from evaluation.leftovers import warn_of_leftovers
from retort.config.composition import compose_config
from retort.config.overrides import Overrides, require_keys
from retort.config.targets import make_metrics, read_corpus
from retort.config.typed import typed_config
from retort.jobs.claims import claimed
from retort.jobs.planning import Job
from retort.reports.html import write_run_report
from retort.run.folder import RunFolder, describe_data
from retort.run.scoring import Scoring, predictions_of
from retort_core.errors import UserError
from retort_core.files import file_hash

_KEYS = ("data", "experiment", "metrics", "model.name", "name", "seed", "run_dir")
_REPLY_KEYS = ("prediction", "reply", "response", "hypothesis", "output", "generated_text", "text")


def import_replies(path: Path, overrides: Overrides, config_dir: Path | None) -> RunFolder:
    require_keys(overrides, _KEYS, "import")
    values = compose_config({"model.name": "imported", "knn": "none"} | overrides, config_dir)
    if "model.name" not in overrides:
        values["model"]["name"] = path.name.partition(".")[0] or path.name
    if "name" not in overrides:
        values["name"] = f"{values['model']['name']}-{values['data']['name']}"
    file, config = ExampleFile(path), typed_config(values)
    if not (file.records or file.lines):
        raise UserError(f"{path} is empty.")
    metrics = make_metrics(values)
    divided = DividedCorpus(AuditedCorpus.audit(read_corpus(values), config.data), config.data)
    replies = _replies(file, divided.examples["test"])
    # Files of one name are different systems, unless the user says that they are one system's seeds.
    source = {"file": path.name, "hash": file_hash(path)[:8], "named": "model.name" in overrides}
    with claimed(Job(values)) as folder:
        folder.update_record(imported=source, data=describe_data(divided.corpus))
        divided.corpus.save(folder.corpus)
        scoring = Scoring(folder, metrics, values["metrics"])
        scoring.score({"model": predictions_of(divided, replies)}, divided)
        scoring.add_baselines(divided, config.seed)
        write_run_report(folder, metrics)
    return folder


def _replies(file: ExampleFile, examples: Examples) -> list[str]:
    found = file.by_example(examples, _REPLY_KEYS)
    if missing := [row for row in range(len(examples)) if row not in found]:
        others = f", nor to {len(missing) - 1:,} more" * (len(missing) > 1)
        raise UserError(f"{file.path} has no reply to {named(examples, missing[0])}{others}.")
    for where, reply in found.values():
        if not isinstance(reply, str):
            raise UserError(f'{where}: the reply must be text. An empty one is "".')
    warn_of_leftovers(file.path, [reply for _, reply in found.values()])
    return [found[row][1].strip() for row in range(len(examples))]
