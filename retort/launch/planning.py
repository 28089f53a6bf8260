"""Jobs: a config with a folder to run in. A job starts a run, resumes one, or tests a finished one again."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.schema import FREE_ON_RESUME
from datamodules.audit.audited import AuditedCorpus
from retort.config import targets
from retort.config.composition import compose_config
from retort.config.overrides import Overrides, expand_sweep, unquoted
from retort.config.values import Values, is_under, set_value
from retort.launch.other_corpus import (
    corpus_overrides,
    refuse_other_validation_split,
    with_other_test_split,
    with_trained_settings,
)
from retort.messages import as_notice
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.prepare import Prepare, references_hash
from retort.run.fingerprint import HIDDEN_PATH, Fingerprint
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.run.migrations.resuming import with_newer_options, without_repeated_groups
from retort.run.opening import open_run
from retort.run.reopening import refuse_changes, reopened_config
from retort.run.run import Run
from retort.run.servers import require_chosen_servers
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.names import file_name

log = logging.getLogger(__name__)


@dataclass
class Job:
    values: Values
    parent: Run | None = None  # the finished run whose model this job tests
    corpus: AuditedCorpus | None = None  # the parent's corpus, if this job changes it
    references: str | None = None  # the path of the extra references, if read anew for this job
    earlier_config: str | None = None  # the text of config.yaml before a resume, for `undo_claim`
    earlier_stages: Values | None = None  # run.json's finished stages before a resume
    siblings: Sequence[Path] = ()  # other runs that share this job's trained model
    swept: str = ""  # this job's swept settings other than the seed, such as `optim.lr=0.01`

    @property
    def reuse_from(self) -> list[Path]:
        """The runs whose results this job reuses, where the fingerprints match."""
        return [*([self.parent.folder.path] if self.parent else []), *self.siblings]


def command_jobs(
    overrides: Overrides, is_sweep: bool, make_job: Callable[[Overrides, str], Job]
) -> list[Job]:
    """Return a command's job, or each job of its sweep. `make_job` gets a job's overrides and its label."""
    sweep = expand_sweep(overrides) if is_sweep else [(overrides, "")]
    keys = [key for key in overrides if key != "seed" and len({chosen[key] for chosen, _ in sweep}) > 1]
    return [
        replace(make_job(chosen, label), swept=" ".join(f"{key}={unquoted(chosen[key])}" for key in keys))
        for chosen, label in sweep
    ]


def training_job(overrides: Overrides, label: str, config_dir: Path | None, config_file: Path | None) -> Job:
    """Return the job of `retort train`. `label` names the job within a sweep, and is otherwise empty."""
    overrides = dict(overrides)
    if label and "run_dir" in overrides:
        overrides["run_dir"] = str(Path(unquoted(overrides["run_dir"])) / file_name(label))
    saved = None if config_file is None else _read_config_file(config_file, overrides)
    run_dir = Path(unquoted(overrides.get("run_dir", ""))).expanduser()
    resumes = overrides.get("resume", "").lower() == "true"
    if resumes and "run_dir" in overrides and RunFolder(run_dir).record.exists():
        return _resume_job(open_run(run_dir), overrides, config_dir)
    values = compose_config(overrides, config_dir, saved)
    if values["resume"] and (not resumes or values["run_dir"] is None):
        raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
    if config_file is not None:
        require_chosen_servers(config_file.parent, values, overrides)
    if label:
        values["name"] += f"-{label}"
    return Job(values)


def _resume_job(run: Run, overrides: Overrides, config_dir: Path | None) -> Job:
    _announce_user_code(run.saved, run.folder.config)
    values = compose_config(without_repeated_groups(run, overrides), config_dir, run.saved)
    reason = (
        f"A resume cannot change the run in {run.folder.path} "
        "(for other knn or decode settings, or another split, use `retort eval`)"
    )
    require_chosen_servers(run.folder.path, values, overrides)
    refuse_resume(run, values, [Prepare()] if run.uses_api else [Prepare(), Fit(values)], reason)
    return Job(values)


def refuse_resume(run: Run, values: Values, stages: Sequence[Stage], reason: str) -> None:
    """Refuse a new value for any setting that a finished stage has read, or that one of `stages` reads.

    `stages` are those that a resume may continue but never redo, such as fit. `reason` is the start of
    the error message.
    """
    earlier_values, never_redone = with_newer_options(run.saved, values), {stage.name for stage in stages}
    reads = [key for stage in stages for key in stage.fixed_settings(values)]
    if "test model" in run.stages:  # the scores of one split must never replace those of the other
        reads.append("data.evaluate_on")
    for name, entry in run.stages.items():
        if name not in never_redone:
            reads += entry["reads"]
        elif "evaluates" not in run.record:  # the run was not made by `retort eval`
            # Compare with the values that the stage recorded, since config.yaml may have been edited.
            for key, text in Fingerprint.from_json(entry).as_read().settings.items():
                if not text.startswith(HIDDEN_PATH):
                    set_value(earlier_values, key, json.loads(text))
    refuse_changes(
        earlier_values, values, lambda key: is_under(key, FREE_ON_RESUME) or not is_under(key, reads), reason
    )


def _announce_user_code(saved: Values, path: Path) -> None:
    if names := targets.outside_code(saved):
        log.info(
            "%s names code from outside Retort, which will be imported: %s.",
            path,
            ", ".join(names),
            extra=as_notice(f"outside code {names}"),
        )


def _read_config_file(config_file: Path, overrides: Overrides) -> Values:
    # Choosing one of these groups changes the defaults of others. The file does not say which of its values
    # are defaults, so the user's own values would be overwritten too.
    for group in ("experiment", "data", "model", "lora", "optim"):
        if group in overrides:
            raise UserError(
                f"{group}={overrides[group]} would silently replace settings from {config_file}. "
                "With --config-file, change single keys, or choose knn, decode, trainer or logger."
            )
    saved = read_config(config_file)
    _announce_user_code(saved, config_file)
    return saved | {"run_dir": None, "resume": False}


def evaluation_job(
    run: Path, overrides: Overrides, label: str, config_dir: Path | None = None, suffix: str = "eval"
) -> Job:
    """Return a job that tests a finished run's model again, in a new run whose name gains `suffix`."""
    parent = open_run(run)
    parent.require_stage("prepare")
    parent.require_stage("fit")
    saved: Values = parent.saved | {"run_dir": None, "resume": False}
    saved["name"] += f"-{suffix}"
    if saved["data"]["labels"]:  # data.labels records how the model was trained, so it cannot change
        overrides = {
            "data.test_labels" if key == "data.labels" else key: value for key, value in overrides.items()
        }
    data_overrides = corpus_overrides(overrides)
    # The devices that trained the run may not be here, and a test needs no new preference pairs.
    other_overrides = {"trainer": "default", "pairs.count": "null"} | {
        key: value for key, value in overrides.items() if key not in data_overrides
    }
    values = reopened_config(
        parent, saved, other_overrides, config_dir, (*targets.REPLYING_GROUPS, "stages", "metrics")
    )
    require_chosen_servers(parent.folder.path, values, overrides)
    refuse_on_eval(parent, values)
    refuse_other_validation_split(parent, values, data_overrides)
    if label:
        values["name"] += f"-{label}"
        values["run_dir"] = values["run_dir"] and str(Path(values["run_dir"]) / file_name(label))
    if not data_overrides:
        return _with_references(Job(values, parent), is_overridden="data.references" in overrides)
    # The data settings are composed separately, because a data group may also set the model's size.
    values = with_trained_settings(
        reopened_config(parent, saved, data_overrides, config_dir, ["data"])["data"], values
    )
    return Job(values, parent, with_other_test_split(parent, values), values["data"]["references"])


def refuse_on_eval(parent: Run, values: Values) -> None:
    """Refuse a new value for any setting that the run's corpus or model depends on."""
    readers = [(stage, Fingerprint(stage.reads(values))) for stage in (Prepare(), Fit(parent.saved))]

    def may_change(key: str) -> bool:
        return all(stage.tolerates(key, parent) for stage, read in readers if read.has_read(key))

    refuse_changes(parent.saved, values, may_change, "eval cannot change how the model was trained")


def _with_references(job: Job, is_overridden: bool) -> Job:
    """Give the job its extra references. Refuse a changed file, unless the command sets data.references."""
    assert job.parent is not None
    path, corpus = job.values["data"]["references"], job.parent.corpus
    if not is_overridden:
        recorded = job.parent.stages["prepare"]["files"].get("data.references")
        digest = recorded and references_hash(path).get("data.references")
        if not digest:
            return job
        if not digest.startswith(recorded):
            raise UserError(
                f"The references in {path} have changed since the run read them. To use the new ones, add "
                f"data.references={path}."
            )
        if job.parent.config.data.test_examples in (None, job.values["data"]["test_examples"]):
            return job  # the stored references already cover every tested example
    references = targets.further_references(job.values, corpus.splits["test"])
    return replace(job, corpus=replace(corpus, references=references), references=path)
