"""The part of an export that `--knn` adds: the datastores, and all else that Retort needs to reply with them.

An export may be published. So its config and run.json are built from only the entries that replying needs,
which is safer than deleting the private entries from the run's files.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import yaml

from conf.schema import Config
from datamodules.audit.audited import AuditedCorpus
from datamodules.dialogue import Dialogue
from lightning_modules.knn.key_encoder import stored_languages
from retort.config.values import Values, flatten, is_under, merged
from retort.pipeline.stages.index import StoreKeys
from retort.pipeline.stages.tune import TuneKnn
from retort.run.exports import ExportFolder
from retort.run.fingerprint import Fingerprint
from retort.run.folder import RUN_FORMAT
from retort.run.run import Run
from retort_core.errors import UserError
from retort_core.files import file_hash, write_json, write_text
from retrieval.datastore import Datastore, Provenance

TRAINING_TEXT_NOTICE = (
    "The datastore contains training text: each stored response, and the utterance that it answers. "
    "Share this export only if you may share that text."
)
# On opening an export, Retort checks that these stages finished and that these settings are unchanged.
_CHECKED_STAGES = ("fit", "datastore", "index", "tune")
_CHECKED_SETTINGS = ("knn", "seed", "trainer.precision")
# The entries of run.json that affect replies.
_RECORD_KEYS = ("labels", "precision", "fixed_cuts")


def exportable_datastores(run: Run) -> list[Datastore]:
    """Return the run's datastores. Raise a UserError unless they are intact and can be exported."""
    if not run.config.knn.enabled:
        raise UserError(f"{run.folder.path} has no datastore. Build one with `retort eval RUN knn=tuned`.")
    run.require_stage("test knn")
    for key, value in flatten(run.values["knn"], "knn.").items():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, str) and os.path.isabs(item) for item in items):  # noqa: PTH117
            raise UserError(f"{key} names a file on this machine, so kNN would not work in an export.")
    stores = []
    for folder in map(run.folder.datastore, stored_languages(run.config.knn, run.config.data)):
        # Check that the keys came from the run's weights, as the exported manifest will claim.
        key_layer = Datastore(folder).manifest["key_layer"]
        provenance = Provenance(file_hash(run.folder.best_checkpoint), run.tokenizer.fingerprint, key_layer)
        stores.append(Datastore(folder, provenance))
        stores[-1].verify()
    return stores


def write_datastores(run: Run, stores: Sequence[Datastore], export: Path) -> None:
    """Add the datastores to `export`, a folder that already holds the exported model."""
    folder = ExportFolder.inside(export)
    shutil.copytree(run.folder.tokenizer, folder.tokenizer)
    for store in stores:
        copy = folder.datastore(store.folder.name)
        copy.mkdir(parents=True)
        for pattern in (*StoreKeys.writes, *TuneKnn.writes):
            for file in store.folder.glob(Path(pattern).name):
                shutil.copy2(file, copy)  # an unchanged modification time lets Retort skip the checksum
        # The weights are the same as in best.ckpt, but their file has another hash.
        write_json(copy / "manifest.json", store.manifest | {"weights": file_hash(folder.weights)})
    AuditedCorpus({"train": _stored_text(run, stores)}, leaked={}, notes=[]).save(folder.corpus)
    write_text(folder.config, yaml.safe_dump(_config(run), sort_keys=False, allow_unicode=True))
    write_json(folder.record, _record(run))


def _stored_text(run: Run, stores: Sequence[Datastore]) -> list[Dialogue]:
    """Return the training dialogues with only each stored response and the utterance that it answers.

    Other utterances become empty, so that every dialogue and turn keeps its number. So does any grounding,
    such as a system prompt. Labels, speakers' names and group ids are dropped.
    """
    tasks = run.config.data.parsed_tasks
    to_keep: dict[int, set[tuple[str, int]]] = defaultdict(set)  # (language, turn) pairs, by dialogue
    for store in stores:
        # A response's tokens are stored consecutively, so it is enough to read each response's first token.
        origins = store.origins[:, :3]  # each token's task, dialogue and turn
        starts_response = np.append(True, (origins[1:] != origins[:-1]).any(axis=1))
        for task, dialogue, turn in origins[starts_response].tolist():
            to_keep[dialogue] |= {(tasks[task].context, turn - 1), (tasks[task].response, turn)}
    return [
        _with_only(dialogue, to_keep[number])
        for number, dialogue in enumerate(run.stored_corpus.splits["train"])
    ]


def _with_only(dialogue: Dialogue, kept: set[tuple[str, int]]) -> Dialogue:
    """Return the dialogue's text, with an empty string for each language and turn that is not in `kept`."""
    utterances, kept = {}, {(language, turn) for language, turn in kept if turn >= dialogue.grounded}
    for language in {language for language, _ in kept}:
        texts = enumerate(dialogue.texts(language))
        utterances[language] = tuple(text if (language, turn) in kept else "" for turn, text in texts)
    return Dialogue(utterances)


def _config(run: Run) -> Values:
    """Return the default config, with the run's values for the settings that affect kNN's replies."""
    config = run.config
    return merged(
        asdict(Config(name="export", seed=config.seed, decode=config.decode)),
        {
            "data": asdict(config.data) | {"root": None, "references": None, "preferences": None},
            "model": {"name": config.model.name},
            "knn": run.values["knn"],
            "trainer": {"precision": config.trainer.precision},
        },
    )


def _record(run: Run) -> Values:
    stages = {}
    for name in (name for name in _CHECKED_STAGES if name in run.stages):
        recorded = Fingerprint.from_json(run.stages[name])
        settings = {key: text for key, text in recorded.settings.items() if is_under(key, _CHECKED_SETTINGS)}
        files = recorded.files if name == "tune" else {}  # the hashes of a custom mixer's code
        stages[name] = {"needs": [], **Fingerprint(list(settings), settings, files).to_json()}
    entries = {key: run.record[key] for key in _RECORD_KEYS if key in run.record}
    return {"format": RUN_FORMAT, "stages": stages, **entries}
