"""Migrations of run folders from earlier formats. No other code in `retort` handles those formats.

Each module converts one part of a run to the current format. The config and run.json are converted when the
run is opened, and the larger parts when they are first read. Only `upgrade` writes to the folder.
"""

from functools import partial
from pathlib import Path

import yaml

from datamodules.audit.audited import AUDIT_REVISION
from retort.config.values import Values
from retort.run.folder import RUN_FORMAT, RunFolder
from retort.run.migrations import config, corpus, fingerprints, scores, training
from retort.run.origin import describe_data
from retort.run.run import LazyReaders, Run
from retort_core.files import write_json, write_text
from retort_core.moved_classes import with_current_names

__all__ = ["migrated_run", "read_config", "upgrade"]


def read_config(path: Path) -> Values:
    """Read a saved config as today's settings."""
    return training.migrated_config(config.read_config(path))


def migrated_run(folder: RunFolder, open_ancestor: corpus.OpenAncestor) -> Run:
    """Return the run in this folder as if it had today's format."""
    saved, values = with_current_names(folder.read_record()), config.read_config(folder.config)
    saved, values = training.migrated_record(saved, values), training.migrated_config(values)
    stages = fingerprints.migrated_stages(saved, values, folder)
    if source := saved.pop("imported", None):
        # Formats 2 to 5 described the file of imported replies in run.json, not in a stage's inputs.
        values = config.with_imported_file(values, source)
        if test := stages.get("test model"):
            test["files"], test["reads"] = {"model.file": source["hash"]}, [*test["reads"], "model"]
    run = Run(folder, saved | {"format": RUN_FORMAT, "stages": stages}, values)
    if _has_outdated_audit(saved):
        had_novel_flags = saved["format"] > 1
        run.record |= corpus.migrated_description(run)
        run.readers = LazyReaders(
            corpus=partial(
                corpus.migrated_corpus, open_ancestor=open_ancestor, had_novel_flags=had_novel_flags
            ),
            notes=partial(corpus.notes_on_new_flags, had_novel_flags=had_novel_flags),
            predictions=scores.migrated_predictions,
            scores=scores.migrated_scores,
        )
    run.record["stages"] = fingerprints.with_fingerprints(run.record, values)
    return run


def upgrade(run: Run) -> None:
    """Rewrite the run's folder in today's format. Call this before any other write to the folder."""
    folder, record = run.folder, run.record
    saved = folder.read_record()
    if saved["format"] == RUN_FORMAT and not _has_outdated_audit(saved):
        return
    if folder.metrics.is_file():
        scores.write_scores(run)
    if _has_outdated_audit(saved) and run.has_corpus:
        record = record | _with_new_audit(run)
        run.corpus.save(folder.corpus)
    write_text(folder.config, yaml.safe_dump(run.saved, sort_keys=False, allow_unicode=True))
    write_json(folder.record, record)
    run.record, run.readers = record, LazyReaders()


def _has_outdated_audit(record: Values) -> bool:
    """Return whether the run's leak flags, and therefore its scores, must be recomputed.

    The audit is the search for held-out dialogues that copy or paraphrase training data. It sets the flags.
    """
    return "data" in record and (record["format"] < 5 or record["data"].get("audit") != AUDIT_REVISION)


def _with_new_audit(run: Run) -> Values:
    """Return the entries of run.json that change with the leak flags."""
    old, new = (describe_data(corpus, run.config.data.turns) for corpus in (run.stored_corpus, run.corpus))
    return {
        "data": new | {"notes": run.record["data"]["notes"]},
        "stages": fingerprints.after_new_audit(
            run.stages, new["contents"] != old["contents"], new["contents"]
        ),
    }
