"""The job of `retort add`, which copies a finished run and adds dialogues to its retrieval datastore."""

from dataclasses import replace
from pathlib import Path

from datamodules.additions import read_additions, with_additions
from datamodules.examples import Examples
from datamodules.settings import Task
from retort.config.overrides import Overrides, file_options, without_file_options
from retort.config.typed import typed_config
from retort.launch.planning import Job, evaluation_job
from retort_core.errors import UserError, require_choice


def addition_job(
    run: Path,
    file: Path,
    task_name: str | None,
    translation: Path | None,
    overrides: Overrides,
    config_dir: Path | None = None,
) -> Job:
    """Return the job that adds the dialogues in `file` to a copy of the run, and tests that copy."""
    job = evaluation_job(run, without_file_options(overrides), "", config_dir, suffix="added")
    config = typed_config(job.values)
    if not (config.knn.enabled or config.exemplars._target_):
        raise UserError("Dialogues go into the datastore, and this run has knn=none. Add knn=tuned.")
    if task_name is None and len(config.data.tasks) > 1:
        raise UserError(
            f"This run has several tasks, so name one with --task: {', '.join(config.data.tasks)}."
        )
    task = Task.parse(task_name or config.data.tasks[0])
    require_choice("--task", str(task), config.data.tasks)
    if not config.exemplars._target_ and task not in map(Task.parse, config.knn.tasks or config.data.tasks):
        raise UserError(
            f"knn.tasks keeps {task} out of the datastore. Add {task} to it, or set knn.tasks=null."
        )
    if translation is None and task.context != task.response:
        raise UserError(f"{task} needs --translation: a file with the same dialogues in {task.response}.")
    if translation is not None and task.context == task.response:
        raise UserError(f"--translation is for a cross-lingual task, and {task} is not one.")

    files = {task.context: file.expanduser(), task.response: (translation or file).expanduser()}
    additions = read_additions(files, file_options(overrides, job.values["data"]))
    if not len(Examples.cut(additions, [task], "all")):
        raise UserError(f"{file} holds no response: no dialogue has an utterance that answers another.")
    assert job.parent is not None
    corpus = with_additions(job.corpus or job.parent.corpus, additions, config.data.leak_threshold)
    return replace(job, corpus=corpus)
