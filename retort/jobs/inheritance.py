"""What a new run takes over from the finished run whose model it uses."""

import os
import shutil
from pathlib import Path

from conf.schema import is_among
from datamodules.audit.audited import AuditedCorpus
from retort.config.composition import changed_keys, read_config
from retort.config.typed import Values
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from retort_core.files import read_json, write_json

_STAGES_WITHOUT_KNN = ["test model", "context", "baselines"]
_LABELS = ("name", "run_dir", "resume", "logger.", "trainer.enable_progress_bar")


def describe_data(corpus: AuditedCorpus) -> Values:
    sizes = {split: len(dialogues) for split, dialogues in corpus.splits.items()}
    added = sum(bool(dialogue.added) for dialogue in corpus.splits["train"])
    return {"hashes": corpus.hashes, "dialogues": sizes, "added_dialogues": added, "notes": corpus.notes}


def inherit(
    parent: RunFolder, folder: RunFolder, values: Values, versions: Values, corpus: AuditedCorpus | None
) -> Values:
    """Link the results of the parent's stages that would only be repeated. Gives entries for the record.

    `corpus` is the parent's with dialogues added, if any are.
    """
    record, saved = parent.read_record(), read_config(parent.config)
    old, new = saved["knn"], values["knn"]
    entries = {"evaluates": str(parent.path), "data": record["data"]}
    stages, files = ["prepare", "fit"], [parent.best_checkpoint, *parent.tokenizer.glob("*")]
    files += parent.logs.glob(parent.curves.name)
    if corpus is None:
        files.append(parent.corpus)
    else:
        corpus.save(folder.corpus)
        entries["data"] = describe_data(corpus)

    same_keys = all(old[key] == new[key] for key in ("key_layer", "key_dtype"))
    if new["enabled"] and same_keys and "index" in record["stages"] and parent.datastores.is_dir():
        same_tuning = old == new and corpus is None
        stages += ["datastore", "tune"] if same_tuning else ["datastore"]
        stored = parent.datastores.glob("[!.]*/[!.]*")
        files += [path for path in stored if same_tuning or path != parent.tuning(path.parent.name)]
        if corpus is not None:
            entries["stored_dialogues"] = record["data"]["dialogues"]["train"]

    # Without a change, the point of an eval is to test again.
    changed = [key for key in changed_keys(saved, values) if not is_among(key, _LABELS)]
    only_knn = bool(changed) and all(key.startswith("knn.") for key in changed)
    if only_knn and corpus is None and record["versions"] == versions and "report" in record["stages"]:
        metrics = read_json(parent.metrics)
        metrics["systems"].pop("knn", None)
        predictions = [parent.predictions(system) for system in metrics["systems"]]
        if "bleurt_model" not in metrics and all(path.is_file() for path in predictions):
            write_json(folder.metrics, metrics)
            stages += _STAGES_WITHOUT_KNN
            files += predictions

    for source in files:
        _link(source, folder.path / source.relative_to(parent.path))
    return entries | {"stages": {name: record["stages"][name] for name in stages if name in record["stages"]}}


def _link(source: Path, copy: Path) -> None:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source, copy)  # safe to share: files are replaced, never written over
        except OSError:
            shutil.copyfile(source, copy)
    except OSError as error:
        raise UserError(f"Cannot copy {source} to {copy}: {error.strerror}.") from error
