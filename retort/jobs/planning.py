"""Jobs: a config with a folder to run in. A job starts a run, resumes one, or tests a finished one again."""

import logging
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from datamodules.audit.audited import AuditedCorpus
from retort.config import targets
from retort.config.composition import compose_config, read_config, with_typed_options
from retort.config.overrides import Overrides, unquoted
from retort.config.values import Values
from retort.jobs.other_corpus import (
    corpus_overrides,
    with_other_test_split,
    with_trained_settings,
)
from retort.run.changes import refuse_on_eval, refuse_on_resume
from retort.run.folder import RunFolder
from retort.run.reopening import reopened_config
from retort_core.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Job:
    values: Values
    parent: RunFolder | None = None  # the finished run whose model this job tests
    corpus: AuditedCorpus | None = None  # the parent's, if this job adds to it or replaces its test split
    earlier_config: str | None = None  # of the run that this job resumes, once its folder is claimed
    earlier_stages: Values | None = None


def training_job(overrides: Overrides, label: str, config_dir: Path | None, config_file: Path | None) -> Job:
    overrides = dict(overrides)
    if label and "run_dir" in overrides:
        overrides["run_dir"] = str(Path(unquoted(overrides["run_dir"])) / file_name(label))
    saved = None if config_file is None else _repeated(config_file, overrides)
    run_dir = Path(unquoted(overrides.get("run_dir", ""))).expanduser()
    resumes = overrides.get("resume", "").lower() == "true"
    if resumes and "run_dir" in overrides and RunFolder(run_dir).record.exists():
        return _resumed(RunFolder.open(run_dir), overrides, config_dir)
    values = compose_config(overrides, config_dir, saved)
    if values["resume"] and (not resumes or values["run_dir"] is None):
        raise UserError("Resume with both resume=true and run_dir=FOLDER on the command line.")
    if label:
        values["name"] += f"-{label}"
    return Job(values)


def _resumed(folder: RunFolder, overrides: Overrides, config_dir: Path | None) -> Job:
    folder.require_own_model()
    saved = read_config(folder.config)
    _announce_outside_code(saved, folder.config)
    values = compose_config(overrides, config_dir, saved)
    # Format 1 began by saving only the options that were given, and typed by their looks.
    retyped = [
        section
        for section in targets.sections(values, ("data", "model"))
        if targets.target_name(saved, section) == targets.target_name(values, section)
        and targets.option_values(saved, section) != targets.option_values(values, section)
    ]
    saved = with_typed_options(saved | {"config_dir": values["config_dir"]}, retyped)
    refuse_on_resume(saved, values, folder.read_record()["stages"], folder.path)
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
    parent = RunFolder.open(run)
    parent.require_stage("fit")
    saved: Values = read_config(parent.config) | {"run_dir": None, "resume": False}
    saved["name"] += f"-{suffix}"
    if saved["data"]["labels"]:  # which goes on saying how the model was trained
        overrides = {
            "data.test_labels" if key == "data.labels" else key: own for key, own in overrides.items()
        }
    of_corpus = corpus_overrides(overrides)
    # The devices that trained the run may not be here.
    own = {"trainer": "default"} | {key: value for key, value in overrides.items() if key not in of_corpus}
    values, corpus = reopened_config(parent, saved, own, config_dir, ("rerank", "metrics")), None
    refuse_on_eval(saved, values)
    if of_corpus:
        # Apart, because a data group may also set a model's size.
        chosen = reopened_config(parent, saved, of_corpus, config_dir, ["data"])
        values = with_trained_settings(chosen["data"], values)
        corpus = with_other_test_split(parent, saved, values)
    if label:
        values["name"] += f"-{label}"
        values["run_dir"] = values["run_dir"] and str(Path(values["run_dir"]) / file_name(label))
    return Job(values, parent, corpus)


def file_name(name: str) -> str:
    """Safe on any file system. Where that loses more than spaces, a hash keeps different names apart."""
    safe = re.sub(r"[^\w.=-]+", "_", name).strip("._")[:100]
    return safe if safe == name.replace(" ", "_") else f"{safe}-{zlib.crc32(name.encode()):08x}"
