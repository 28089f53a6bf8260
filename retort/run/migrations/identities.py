"""The migration of a study's identities, which releases 0.4.0 and 0.5.0 had in place of fingerprints.

An identity, like a fingerprint, lists the settings and file hashes that a result depends on. Identities
appear in a study's `scores/` files of format 1 (release 0.4.0) and format 2 (0.5.0), and in the study.json of
those releases' run folders.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from datamodules.dialogue import Corpus
from retort.config.sources import source_files
from retort.config.targets import imported, sections
from retort.config.values import Values, flatten
from retort.run.fingerprint import HASH_LENGTH, HIDDEN_PATH, Fingerprint
from retort.run.folder import RunFolder
from retort.run.inputs import model_folder
from retort.run.run import Run
from retort_core.files import content_hash, text_hash, weights_hash
from retort_core.moved_classes import with_current_names

_OLD = "old "  # a prefix for the label of a file that an identity hashed differently from a fingerprint
# The labels whose hashes are still computed in the same way, mapped to today's labels.
_SAME_HASHES = {"data.root": "data.root", "data.references": "data.references", "replies": "model.file"}
# Each stage's revision (the version number of its code) in release 0.5.0. A stage such as `test` runs the
# same code for every system, so it is listed only for the system `model`.
_REVISIONS = {
    **dict.fromkeys(("prepare", "fit", "datastore", "index", "tune", "context", "score"), 2),
    **{"test model": 2, "perplexity model": 2, "lengths": 1, "evidence": 1, "audit": 3},
}
_BUILT_IN_CORPORA = ("demo", "dailydialog", "opensubtitles", "xdailydialog")


def fingerprint_of_identity(identity: Values, scores_format: int) -> Fingerprint:
    """Convert an identity. Pass the result through `checked_against_inputs` before comparing it."""
    settings = {key: _setting_text(text) for key, text in with_current_names(identity["settings"]).items()}
    files: dict[str, str | None] = {}
    for label, digest in identity["files"].items():
        if label in _SAME_HASHES:
            files[_SAME_HASHES[label]] = digest and digest[:HASH_LENGTH]
        else:
            files[_OLD + label] = digest
    if "model.file" in files:
        settings["model._target_"] = json.dumps("retort.pipeline.systems.imported.Imported")
    revisions = _REVISIONS | {f"tune model+{json.loads(settings['rerank.name'])}": 2}
    revisions |= {f"measure {key.split('.')[1]} model": 2 for key in settings if key.startswith("metrics.")}
    if scores_format == 1:
        revisions |= dict.fromkeys(_faulty_stages({key: json.loads(settings[key]) for key in settings}), 1)
        files[f"{_OLD}release"] = "0.4.0"
    reads = list(dict.fromkeys(key.partition(".")[0] for key in settings))
    return Fingerprint(reads, settings, files, revisions=revisions)


def fingerprint_of_stamp(stamp: Values) -> Fingerprint:
    """Return the fingerprint in `stamp`, the content of a run folder's study.json from any release."""
    if "identity" not in stamp:
        return Fingerprint.from_json(stamp["fingerprint"])
    is_first_release = "model.revision" not in stamp["identity"]["settings"]
    return fingerprint_of_identity(stamp["identity"], 1 if is_first_release else 2)


def _setting_text(text: str) -> str:
    """Convert a setting's value. An identity stored an absolute path as the text `a path` or as a hash."""
    is_path = text == "a path" or re.fullmatch("[0-9a-f]{12}", text)
    return f'{HIDDEN_PATH}{text}>"' if is_path else text


def _faulty_stages(settings: Values) -> list[str]:
    """Return the stages that a bug in release 0.4.0 affected under these settings."""
    stages = []
    if settings["knn.index"] == "auto" and (settings["knn.probes"], settings["knn.rerank"]) != (None, None):
        stages.append("index")  # the automatic index kept these two settings, and so had a low recall
    ranks_by_mmi = str(settings["rerank._target_"]).endswith(".Mmi")
    if settings["trainer.precision"] not in ("auto", "32-true"):
        stages.append("test model")  # logits were rounded to 16 bits
    elif ranks_by_mmi and settings["decode.repetition_penalty"] != 1:
        stages.append("test model")  # a beam's probability included the penalty
    return stages


def checked_against_inputs(
    stored: Fingerprint,
    values: Values,
    open_run: Callable[[], Run | None],
    read_corpus: Callable[[], Corpus | None],
) -> Fingerprint:
    """Make a converted identity comparable with a current fingerprint, by hashing its input files again.

    A fingerprint that was not converted from an identity is returned unchanged.

    Args:
        stored: The fingerprint of a study's stored result.
        values: The settings that the study now gives for that result.
        open_run: Gives the run that made the result, if its folder exists.
        read_corpus: Gives the corpus of `values`, if this machine has it.
    """
    old = {key.removeprefix(_OLD): digest for key, digest in stored.files.items() if key.startswith(_OLD)}
    if not old:
        return stored
    files = {label: digest for label, digest in stored.files.items() if not label.startswith(_OLD)}
    faulty = _faulty_stages_of_inputs(values, open_run(), read_corpus) if old.pop("release", None) else []
    for label, digest in old.items():
        todays_label, hash_now = _rehashed(label, values)
        # An unchanged file gets None, which comparisons skip. A changed file keeps its old hash, which will
        # differ from the current fingerprint's.
        files[todays_label] = None if hash_now == digest else digest or files.get(todays_label)
    return replace(stored, files=files, revisions=stored.revisions | dict.fromkeys(faulty, 1))


def _rehashed(label: str, values: Values) -> tuple[str, str | None]:
    """Return the current form of an identity's label, and the input's hash as an identity computed it."""
    if (section := label.removesuffix(".code")) != label and section in sections(values):
        sources = source_files(imported(values, section))
        hashes = json.dumps(list(map(_old_hash, sources.values())))
        return next(iter(sources), label), text_hash(hashes)[:HASH_LENGTH]
    value = flatten(values).get(label)
    digests = [_old_hash(Path(str(path))) for path in (value if isinstance(value, list) else [value])]
    return f"{label}[0]" if isinstance(value, list) else label, "".join(filter(None, digests)) or None


def _old_hash(path: Path) -> str | None:
    run = RunFolder(path)
    digest = weights_hash(run.best_checkpoint if run.record.is_file() else path) or content_hash(path)
    return digest and digest[:HASH_LENGTH]


def _faulty_stages_of_inputs(
    values: Values, run: Run | None, read_corpus: Callable[[], Corpus | None]
) -> list[str]:
    """Return the stages that a bug in release 0.4.0 affected on this machine, model or corpus."""
    stages = []
    if run and run.record.get("precision", "32-true") != "32-true":
        stages.append("test model")
    if run and "datastore" in run.stages and run.stages["datastore"]["revisions"]["datastore"] == 1:
        stages.append("datastore")
    if values["lora"]["enabled"] and _has_chat_template(values["model"]):
        stages.append("fit")  # LoRA left the embeddings of the template's tokens frozen
    if values["data"]["name"] not in _BUILT_IN_CORPORA and (corpus := read_corpus()):
        dialogues = [dialogue for split in corpus.splits.values() for dialogue in split]
        if any(dialogue.grounded for dialogue in dialogues):
            stages.append("test model")  # baselines and rerankers treated a persona or document as a turn
        if (
            max(
                Counter(dialogue.group for dialogue in dialogues if dialogue.group is not None).values(),
                default=1,
            )
            > 1
        ):
            stages.append("audit")  # sharing a group with a training dialogue did not count as a leak
    return stages


def _has_chat_template(model: Values) -> bool:
    folder = model["pretrained"] and model_folder(model["pretrained"], model["revision"])
    if not folder:
        return False
    config = folder / "tokenizer_config.json"
    is_in_config = config.is_file() and b'"chat_template"' in config.read_bytes()
    return is_in_config or (folder / "chat_template.jinja").is_file()
