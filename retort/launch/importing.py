"""The job of `retort import`, which creates a run that scores another tool's replies and trains no model."""

from dataclasses import asdict
from pathlib import Path

from lightning_modules.settings import ModelSettings
from retort.config.composition import compose_config
from retort.config.overrides import Overrides, require_keys
from retort.config.targets import make_metrics
from retort.config.typed import plain
from retort.config.values import Values
from retort.launch.locking import claimed
from retort.launch.planning import Job
from retort.pipeline.runner import Runner
from retort.pipeline.stages.plan import plan
from retort.pipeline.systems.imported import Imported, ImportedOptions
from retort.pipeline.systems.plan import planned_systems
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retort.run.run import Run
from retort_core.errors import UserError
from retort_core.files import content_hash
from retort_core.plugins import full_name

IMPORT_KEYS = ("data", "experiment", "metrics", "model.name", "name", "seed", "run_dir")


def import_config(
    path: Path, overrides: Overrides, config_dir: Path | None, keep_marks: bool = False
) -> Values:
    """Return the config of a run that imports the replies in this file.

    Replies that contain subword marks (such as `@@`) or special tokens are refused, unless `keep_marks`
    is set.
    """
    require_keys(overrides, IMPORT_KEYS, "import")
    without_add_ons = {"knn": "none", "exemplars": "none", "rerank": "none"}
    values = compose_config(without_add_ons | overrides, config_dir)
    if "model.name" in overrides:
        name, options = values["model"]["name"], ImportedOptions(path.absolute(), keep_marks)
    else:  # the hash keeps different files with the same name from being compared as seeds of one system
        name, digest = path.name.partition(".")[0] or path.name, content_hash(path)
        options = ImportedOptions(path.absolute(), keep_marks, digest and digest[:8])
    # Replace all of the `model` settings, since an `experiment=` preset may have described a real model.
    values["model"] = asdict(ModelSettings(name, full_name(Imported))) | plain(options)
    if "name" not in overrides:
        values["name"] = f"{name}-{values['data']['name']}"
    return values


def import_replies(path: Path, overrides: Overrides, config_dir: Path | None, keep_marks: bool) -> RunFolder:
    """Run the job in this process, since it needs neither a device nor torch."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file. Save the replies in one, and import that.")
    values = import_config(path, overrides, config_dir, keep_marks)
    metrics = make_metrics(values)

    def runner(run: Run) -> Runner:
        return Runner(run, plan(run, planned_systems(run), metrics))

    # The checks come first, so that no folder is created for a file that does not match the examples.
    runner(Run(RunFolder(Path()), {"stages": {}}, values)).check()
    with claimed(Job(values)) as folder:
        runner(open_run(folder.path)).execute()
    return folder
