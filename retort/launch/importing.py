"""The job of `retort import`: a run whose `model` system is another tool's replies."""

from pathlib import Path

from datamodules.audit.audited import limited
from datamodules.example_files import ExampleFile
from datamodules.examples import Examples, cut_splits
from evaluation.scores.tokenizer_artifacts import refuse_leftovers
from retort.config.composition import compose_config
from retort.config.overrides import Overrides, require_keys
from retort.config.targets import make_metrics, read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.launch.locking import claimed
from retort.launch.planning import Job
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.systems.plan import planned_systems
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort_core.files import file_hash

IMPORT_KEYS = ("data", "experiment", "metrics", "model.name", "name", "seed", "run_dir")


def import_config(path: Path, overrides: Overrides, config_dir: Path | None) -> Values:
    require_keys(overrides, IMPORT_KEYS, "import")
    values = compose_config(
        {"model.name": "imported", "knn": "none", "exemplars": "none"} | overrides, config_dir
    )
    values["model"]["pretrained"] = None  # of a preset
    if "model.name" not in overrides:
        values["model"]["name"] = path.name.partition(".")[0] or path.name
    if "name" not in overrides:
        values["name"] = f"{values['model']['name']}-{values['data']['name']}"
    return values


def read_replies(file: ExampleFile, test: Examples, keep_marks: bool = False) -> list[str]:
    replies = file.replies(test, keep_marks)
    if not keep_marks:
        refuse_leftovers(file.path, replies)
    return replies


def import_replies(path: Path, overrides: Overrides, config_dir: Path | None, keep_marks: bool) -> RunFolder:
    values = import_config(path, overrides, config_dir)
    file, config = ExampleFile(path), typed_config(values)
    metrics = make_metrics(values)
    splits = limited(read_corpus(values), config.data.limit).splits
    replies = read_replies(file, cut_splits(splits, config.data)["test"], keep_marks)
    # Files of one name are different systems, unless the user says that they are one system's seeds.
    source = {"file": path.name, "hash": file_hash(path)[:8], "named": "model.name" in overrides}
    with claimed(Job(values)) as folder:
        folder.update_record(imported=source)
        run = open_run(folder.path)
        systems = planned_systems(run)
        systems["model"].replies = replies  # type: ignore[attr-defined]
        Runner(run, plan(run, systems, metrics)).execute()
    return folder
