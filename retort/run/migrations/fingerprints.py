"""The migration of the stages' entries in run.json, which decide what is reused.

An entry holds the stage's fingerprint: the settings, data and code revision that its result depends on.
Revision 0 marks a result that stays in its own run, but that no other run may reuse.
"""

import json

from evaluation.scores.baselines import BASELINES
from retort.config.values import Values
from retort.run.fingerprint import Fingerprint, portable_text
from retort.run.folder import RunFolder
from retort_core.files import read_json, text_hash

_REMOVED_SETTINGS = ("knn.adaptive", "data.rigid_cuts", "data.persona_key")


def migrated_stages(record: Values, values: Values, folder: RunFolder) -> Values:
    """Upgrade the stages' entries to format 5, unless they are newer. `record` is run.json as saved."""
    if record["format"] < 4:
        record = record | {"stages": _reconstructed_stages(record, folder)}
    if record["format"] < 5:
        _keep_unaffected_knn_stages(record, values["knn"])
    return record["stages"]


def with_fingerprints(record: Values, values: Values) -> Values:
    """Return the stages' entries in today's format."""
    return {
        name: entry if "revisions" in entry else _with_fingerprint(name, entry, record, values)
        for name, entry in record["stages"].items()
    }


def _with_fingerprint(name: str, entry: Values, record: Values, values: Values) -> Values:
    """Convert an entry of format 5. Values that the entry omits are taken from the run."""
    reads, needs, files = entry.get("reads", []), entry.get("needs", {}), entry.get("files", {})
    data = dict(entry.get("splits") or record.get("data", {}).get("contents", {}))
    if needs.get("fit"):
        data["fit"] = text_hash(needs["fit"])
    if name == "fit":
        files = files | record.get("method_files", {})
        reads = [key for key in reads if key != "exemplars"]  # `files` has a hash for the exemplars
    fingerprint = Fingerprint.of(values, values, files, data, {name: entry.get("revision", 0)})
    recorded = {key: portable_text(json.loads(text)) for key, text in entry.get("settings", {}).items()}
    settings = {
        key: text for key, text in (fingerprint.settings | recorded).items() if key not in _REMOVED_SETTINGS
    }
    return (
        {"seconds": entry.get("seconds", 0), "needs": list(needs), "rounding": entry.get("rounding", {})}
        | fingerprint.to_json()
        | {"reads": reads, "settings": settings}
    )


def after_new_audit(stages: Values, has_new_flags: bool, new_splits: Values) -> Values:
    """Update the stages' entries after the leak audit has been redone. `new_splits` has the splits' hashes.

    The run keeps its results. If the audit now flags different dialogues as leaked or novel, other runs may
    not reuse the stages that read those flags.
    """
    entries, splits = {}, Fingerprint.of({}, (), data=new_splits).data
    for name, entry in stages.items():
        entries[name] = entry | {"data": entry["data"] | splits}
        if has_new_flags and name not in ("prepare", "fit", "datastore", "add"):
            entries[name]["revisions"] = {name: 0}
    return entries


def _keep_unaffected_knn_stages(record: Values, knn: Values) -> None:
    """Mark kNN's revision 1 stages as revision 2, unless a bug that revision 2 fixed may have affected them.

    A large datastore takes hours to build, so `retort eval` and `retort add` should reuse an unaffected one.
    """
    stages = record["stages"]
    ran_on_cpu = any(stage.get("rounding", {}).get("device") == "cpu" for stage in stages.values())
    # Revision 1 had these bugs. datastore: a key transform could be read before its copy from the GPU was
    # complete. index: recall could be low. tune: logits were rounded to 16 bits.
    is_unaffected = {
        "datastore": ran_on_cpu or knn["transform"] == "none",
        "add": True,
        "index": knn["index"] != "auto" or (knn["probes"], knn["rerank"]) == (None, None),
        "tune": record.get("precision", "32-true") == "32-true",
    }
    for name in is_unaffected.keys() & stages.keys():
        if is_unaffected[name] and stages[name].get("revision") == 1:
            stages[name]["revision"] = 2


def _reconstructed_stages(record: Values, folder: RunFolder) -> Values:
    """Build stage entries for formats 1 to 3, which stored only each stage's running time."""
    times, stages = record["stages"], Values()
    tested = [*(read_json(folder.metrics).get("systems", ()) if folder.metrics.is_file() else ())]
    if tested:  # the migration of the scores adds any baseline that the run's release lacked
        tested += BASELINES
    tested += [name.removeprefix("test ") for name in times if name.startswith("test ")]
    knn = ["datastore", "add", "index", "tune"]

    def declare(name: str, reads: list[str], needs: list[str], revision: int = 0) -> None:
        needed = dict.fromkeys(need for need in needs if need in stages)
        stages[name] = times.get(name, {}) | {"revision": revision, "reads": reads, "needs": needed}

    if "prepare" in times or "imported" in record:
        declare("prepare", ["data", "model.pretrained"], [])
    if "fit" in times:
        declare(
            "fit", ["seed", "data", "model", "lora", "optim", "trainer", "callbacks", "decode", "metrics"], []
        )
    if "datastore" in times:
        declare("datastore", ["knn.key_layer", "knn.key_dtype"], ["fit"], revision=1)
    if "add" in times or ("index" in times and record["data"].get("added_dialogues")):
        declare("add", [], ["datastore"], revision=1)
    if "index" in times:
        declare("index", ["knn.index"], ["datastore", "add"], revision=1)
    if "tune" in times:
        declare("tune", ["knn"], ["index"], revision=1)
    for system in tested:
        base, _, reranker = system.partition("+")
        reads = ["data", "model.name", "decode"]
        if base == "knn":
            reads.append("knn")
        if reranker:
            reads.append("rerank")
        needs = ["fit", *(knn if base == "knn" else ())]
        if folder.reranker_tuning(system).exists():
            declare(f"tune {system}", reads, needs)
        declare(f"test {system}", ["data"] if system in BASELINES else reads, [*needs, f"tune {system}"])
    if "context" in times:
        declare("context", [], ["fit"])
    if folder.evidence.exists():
        declare("evidence", [], knn)
    if "report" in times:
        declare("report", [], [])
    return stages
