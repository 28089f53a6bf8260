"""What a new run takes over from the finished run whose model it uses."""

import os
import shutil
from pathlib import Path

from datamodules.audit.audited import AuditedCorpus
from evaluation.baselines import BASELINES
from evaluation.protocols import is_first_rule
from retort.config.composition import read_config
from retort.config.effects import effect_of
from retort.config.values import Values, changed_keys
from retort.run.changes import RETRIEVAL, TRAINING, is_outdated
from retort.run.folder import RunFolder, describe_data
from retort.run.systems import SystemPlan
from retort_core.errors import UserError
from retort_core.files import read_json, write_json


def inherit(
    parent: RunFolder, folder: RunFolder, values: Values, versions: Values, corpus: AuditedCorpus | None
) -> Values:
    """Link the results of the parent's stages that would only be repeated. Gives entries for the record.

    `corpus` is the parent's with dialogues added or with another test split, if it has either.
    """
    record, changed = parent.read_record(), changed_keys(read_config(parent.config), values)
    adds = corpus is not None and len(corpus.splits["train"]) > record["data"]["dialogues"]["train"]
    if corpus is not None:
        # The other keys describe the new test split. A store numbers its entries' tasks as the run does.
        changed = [key for key in changed if key == "data.tasks" or effect_of(key).outdates != "prepare"]
    current = [stage for stage in record["stages"] if not is_outdated(stage, changed)]
    entries: Values = {
        key: record[key]
        for key in ("own_generator", "data", "references", "labels", "precision")
        if key in record
    }
    entries["evaluates"] = str(parent.path)
    stages, files = [*TRAINING], [parent.best_checkpoint, *parent.tokenizer.glob("*"), *parent.all_curves]
    files += parent.companion("*").parent.glob("*.ckpt")
    if corpus is None:
        files.append(parent.corpus)
    else:
        corpus.save(folder.corpus)
        entries["data"] = describe_data(corpus)
        if not adds:
            entries["references"] = values["data"].get("references")

    # The index stage always runs, and keeps an index that fits.
    if "datastore" in current and "index" in record["stages"] and parent.datastores.is_dir():
        same_tuning = "tune" in current and not adds
        stages += ["datastore", "tune"] if same_tuning else ["datastore"]
        stored = parent.datastores.glob("[!.]*/[!.]*")
        files += [path for path in stored if same_tuning or path != parent.tuning(path.parent.name)]
        if adds:
            entries["stored_dialogues"] = record["data"]["dialogues"]["train"]

    # Without a change, the point of an eval is to test again.
    effects = list(map(effect_of, changed))
    same_arithmetic = record["versions"] == versions and not any(effect.rounds for effect in effects)
    if (
        corpus is None
        and same_arithmetic
        and any(effect.outdates for effect in effects)
        and "report" in current
    ):
        tests = [stage for stage in current if stage not in (*TRAINING, *RETRIEVAL, "report")]
        if results := _test_results(parent, folder, tests, values):
            stages, files = stages + tests, files + results

    for source in files:
        _link(source, folder.path / source.relative_to(parent.path))
    return entries | {"stages": {name: record["stages"][name] for name in stages if name in record["stages"]}}


def _test_results(parent: RunFolder, folder: RunFolder, stages: list[str], values: Values) -> list[Path]:
    """Write the scores of the systems that these stages tested, and give their other files."""
    metrics = read_json(parent.metrics)
    systems = [
        name for name in metrics["systems"] if name in BASELINES or SystemPlan.named(name).stage in stages
    ]
    predictions = list(map(parent.predictions, systems))
    measured_later = {*metrics.get("metrics", ()), *["bleurt"] * ("bleurt_model" in metrics)} != {
        *values["metrics"]
    }
    if (
        measured_later
        or is_first_rule(metrics["signature"])
        or not all(path.is_file() for path in predictions)
    ):
        return []
    write_json(folder.metrics, metrics | {"systems": {name: metrics["systems"][name] for name in systems}})
    others = [path for name in systems for path in (parent.counts(name), parent.reranker_tuning(name))]
    return predictions + [path for path in others if path.is_file()]


def _link(source: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, copy)  # safe to share: files are replaced, never written over
        except OSError:
            shutil.copyfile(source, copy)
    except OSError as error:
        raise UserError(f"Cannot copy {source} to {copy}: {error.strerror}.") from error
