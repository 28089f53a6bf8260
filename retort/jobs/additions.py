"""The job of `retort add`: a finished run's model, with more dialogues in its datastore."""

from dataclasses import fields, replace
from pathlib import Path

from datamodules.additions import read_additions, with_additions
from datamodules.audit.audited import AuditedCorpus
from datamodules.corpora.custom import CustomOptions
from datamodules.examples import Examples
from datamodules.settings import Task
from retort.config.overrides import Overrides, unquoted
from retort.config.typed import typed, typed_config
from retort.jobs.planning import Job, evaluation_job
from retort_core.errors import UserError, require_choice

_FILE_KEYS = [f"data.{field.name}" for field in fields(CustomOptions) if field.name != "language"]


def addition_job(
    run: Path,
    file: Path,
    task_name: str | None,
    translation: Path | None,
    overrides: Overrides,
    config_dir: Path | None = None,
) -> Job:
    own = {key: value for key, value in overrides.items() if key not in _FILE_KEYS}
    job = evaluation_job(run, own, "", config_dir, suffix="added")
    config = typed_config(job.values)
    if not config.knn.enabled:
        raise UserError("Dialogues go into the datastore, and this run has knn=none. Add knn=tuned.")
    if task_name is None and len(config.data.tasks) > 1:
        raise UserError(
            f"This run has several tasks, so name one with --task: {', '.join(config.data.tasks)}."
        )
    task = Task.parse(task_name or config.data.tasks[0])
    require_choice("--task", str(task), config.data.tasks)
    if translation is None and task.context != task.response:
        raise UserError(f"{task} needs --translation: a file with the same dialogues in {task.response}.")
    if translation is not None and task.context == task.response:
        raise UserError(f"--translation is for a cross-lingual task, and {task} is not one.")

    options = {key[5:]: job.values["data"][key[5:]] for key in _FILE_KEYS if key[5:] in job.values["data"]}
    options |= {
        key[5:]: None if value == "null" else unquoted(value)
        for key, value in overrides.items()
        if key in _FILE_KEYS
    }
    files = {task.context: file.expanduser(), task.response: (translation or file).expanduser()}
    additions = read_additions(files, typed(CustomOptions, options, "data."))
    if not len(Examples.cut(additions, [task], "all")):
        raise UserError(f"{file} holds no response: no dialogue has an utterance that answers another.")
    assert job.parent is not None
    corpus = with_additions(
        job.corpus or AuditedCorpus.load(job.parent.corpus), additions, config.data.leak_threshold
    )
    return replace(job, corpus=corpus)
