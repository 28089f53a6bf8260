"""Jobs: a config with a folder to run in. A job starts a run, resumes one, or tests a finished one again."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.schema import NO_EFFECT, ROUNDING
from datamodules.audit.audited import AuditedCorpus
from retort import __version__
from retort.config import targets
from retort.config.composition import compose_config, with_typed_options
from retort.config.overrides import Overrides, unquoted
from retort.config.values import Values, is_under, set_value
from retort.launch.other_corpus import corpus_overrides, with_other_test_split, with_trained_settings
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.prepare import references_hash
from retort.run.folder import RunFolder
from retort.run.migrations import read_config
from retort.run.opening import open_run
from retort.run.reopening import refuse_changes, reopened_config
from retort.run.run import Run
from retort_core.errors import UserError
from retort_core.names import file_name

log = logging.getLogger(__name__)

# Fit reads these too. A resume compares the corpus's text, and an eval takes the trained model as it is.
RESUMABLE = (*NO_EFFECT, *ROUNDING, "data.root", "trainer.max_time")
_RETESTABLE = (
    *(*NO_EFFECT, *ROUNDING, "decode", "metrics", "trainer.precision"),
    *("data.test_examples", "data.test_labels", "data.references"),
)


@dataclass
class Job:
    values: Values
    parent: Run | None = None  # the finished run whose model this job tests
    corpus: AuditedCorpus | None = None  # the parent's, if this job changes it
    references: str | None = None  # the file that this job has read them from
    earlier_config: str | None = None  # of the run that this job resumes, once its folder is claimed
    earlier_stages: Values | None = None
    siblings: Sequence[Path] = ()  # other runs of the same model

    @property
    def reuse_from(self) -> list[Path]:
        """The runs whose results this job takes over, where their fingerprints are equal."""
        return [*([self.parent.folder.path] if self.parent else []), *self.siblings]


def training_job(overrides: Overrides, label: str, config_dir: Path | None, config_file: Path | None) -> Job:
    overrides = dict(overrides)
    if label and "run_dir" in overrides:
        overrides["run_dir"] = str(Path(unquoted(overrides["run_dir"])) / file_name(label))
    saved = None if config_file is None else _repeated(config_file, overrides)
    run_dir = Path(unquoted(overrides.get("run_dir", ""))).expanduser()
    resumes = overrides.get("resume", "").lower() == "true"
    if resumes and "run_dir" in overrides and RunFolder(run_dir).record.exists():
        return _resumed(open_run(run_dir), overrides, config_dir)
    values = compose_config(overrides, config_dir, saved)
    if values["resume"] and (not resumes or values["run_dir"] is None):
        raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
    if label:
        values["name"] += f"-{label}"
    return Job(values)


def _resumed(run: Run, overrides: Overrides, config_dir: Path | None) -> Job:
    run.require_model()
    _announce_outside_code(run.saved, run.folder.config)
    if run.record.get("versions", {}).get("retort") != __version__:
        # The command that began the run is repeated, and its groups may have other defaults by now.
        names = {
            group: run.saved[group]["name"]
            for group in ("data", "model", "lora", "knn", "exemplars", "rerank")
        }
        names["experiment"] = run.saved["experiment_name"]
        overrides = {key: value for key, value in overrides.items() if names.get(key) != unquoted(value)}
    values = compose_config(overrides, config_dir, run.saved)
    # An option that the saved config lacks has had its default.
    retyped = [
        section
        for section in targets.sections(values, ("data", "model"))
        if targets.target_name(run.saved, section) == targets.target_name(values, section)
        and targets.option_values(run.saved, section) != targets.option_values(values, section)
    ]
    used = with_typed_options(run.saved | {"config_dir": values["config_dir"]}, retyped)
    for stage in run.stages.values():  # in case config.yaml has been edited
        for key, value in stage.get("settings", {}).items():
            set_value(used, key, json.loads(value))

    def is_free(key: str) -> bool:
        return is_under(key, RESUMABLE) or not (
            is_under(key, Fit(run.saved).settings) or run.has_read(run.stages, key)
        )

    reason = (
        f"A resume cannot change the run in {run.folder.path} (`retort eval` takes other knn and decode keys)"
    )
    refuse_changes(used, values, is_free, reason)
    return Job(values)


def _announce_outside_code(saved: Values, path: Path) -> None:
    if names := targets.outside_code(saved):
        log.info(
            "%s names code from outside Retort, which is imported where it is needed: %s.",
            path,
            ", ".join(names),
        )


def _repeated(config_file: Path, overrides: Overrides) -> Values:
    # These groups' defaults depend on each other, and the file does not say which of its values were typed.
    for group in ("experiment", "data", "model", "lora", "optim"):
        if group in overrides:
            raise UserError(
                f"{group}={overrides[group]} would replace settings of {config_file} unseen. "
                "With --config-file, change single keys, or choose knn, decode, trainer or logger."
            )
    saved = read_config(config_file)
    _announce_outside_code(saved, config_file)
    return saved | {"run_dir": None, "resume": False}


def evaluation_job(
    run: Path, overrides: Overrides, label: str, config_dir: Path | None = None, suffix: str = "eval"
) -> Job:
    parent = open_run(run)
    parent.require_stage("prepare")
    parent.require_stage("fit")
    saved: Values = parent.saved | {"run_dir": None, "resume": False}
    saved["name"] += f"-{suffix}"
    if saved["data"]["labels"]:  # which goes on saying how the model was trained
        overrides = {
            "data.test_labels" if key == "data.labels" else key: value for key, value in overrides.items()
        }
    of_corpus = corpus_overrides(overrides)
    # The devices that trained the run may not be here.
    others = {"trainer": "default"} | {key: value for key, value in overrides.items() if key not in of_corpus}
    values = reopened_config(
        parent, saved, others, config_dir, (*targets.REPLYING_GROUPS, "stages", "metrics")
    )
    refuse_on_eval(saved, values)
    if label:
        values["name"] += f"-{label}"
        values["run_dir"] = values["run_dir"] and str(Path(values["run_dir"]) / file_name(label))
    if not of_corpus:
        return _with_references(Job(values, parent), is_named="data.references" in overrides)
    # Apart, because a data group may also set a model's size.
    values = with_trained_settings(
        reopened_config(parent, saved, of_corpus, config_dir, ["data"])["data"], values
    )
    return Job(values, parent, with_other_test_split(parent, values), values["data"]["references"])


def refuse_on_eval(saved: Values, values: Values) -> None:
    def is_free(key: str) -> bool:
        return is_under(key, _RETESTABLE) or not is_under(key, Fit.settings)

    refuse_changes(saved, values, is_free, "eval tests the model and data that the run has")


def _with_references(job: Job, is_named: bool) -> Job:
    """A file that only the run names is read only if it is the one that the run has read."""
    assert job.parent is not None
    path, corpus = job.values["data"]["references"], job.parent.corpus
    if not is_named:
        recorded = job.parent.stages["prepare"].get("files", {}).get("data.references")
        found = recorded and references_hash(path).get("data.references")
        if not found:
            return job
        if found != recorded:
            raise UserError(
                f"The references in {path} have changed since the run read them. To use the new ones, add "
                f"data.references={path}."
            )
        if job.parent.config.data.test_examples in (None, job.values["data"]["test_examples"]):
            return job  # which has those of every example that it tests
    references = targets.further_references(job.values, corpus.splits["test"])
    return replace(job, corpus=replace(corpus, references=references), references=path)
