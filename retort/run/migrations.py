"""Older run folders, lifted to today's format as they are opened. Nothing else in `retort` knows of them."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import yaml

from conf.schema import Config
from datamodules.audit.audited import AUDIT_REVISION, LOST, AuditedCorpus
from datamodules.labels import TrainingLabels
from evaluation.predictions import Prediction, write_predictions
from evaluation.scores.baselines import BASELINES
from retort.config.composition import GROUPS
from retort.config.values import Values, merged
from retort.run import ancestry
from retort.run.folder import RUN_FORMAT, RunFolder
from retort.run.run import Run
from retort.run.scoring import annotated, describe_data, replies_of, scored
from retort.run.system import baseline_of
from retort_core.errors import UserError
from retort_core.files import read_json, write_json, write_text
from retort_core.moved_classes import with_current_names

# By method: options that are newer than some saved configs, at the values that those runs trained with.
_EARLIER_OPTIONS: dict[str, Values] = {
    "lightning_modules.methods.nexus.Nexus": {
        "state_weight": 1.0,
        "kl_weight": 1.0,
        "prior_share": 0.0,
        "code_trains_encoders": True,
    },
}
_EARLIER_READING = {
    **dict.fromkeys(("time_column", "parent_column", "label_column"), "none"),
    **{"markers": "keep", "quotes": True},
}
# Formats 1 and 2 kept none of an ancestor's data, and began a note thus if it was not the run's own.
_HAD_OTHER_DATA = "The model started from a run with other training data"
# Formats 3 and 4 had this note in place of LOST, and still called dialogues novel.
_FIRST_LOST = (
    "An ancestor run's training data is gone, so it is unknown whether the model saw the novel dialogues."
)
_FIRST_BLEURT = {"title": "BLEURT", "higher_is_better": True, "tested": False, "is_mean": True}
_BERTSCORE = "evaluation.learned.bertscore.BertScore"
# The ranges of the built-in learned metrics, which formats 1 to 4 did not record.
_VALUE_RANGES = {
    _BERTSCORE: [-100, 100],
    "evaluation.learned.coherence.Coherence": [0, 100],
    "evaluation.learned.llm_judge.LlmJudge": [0, 2],
}
_FIRST_TOKENS = "|tok:words|"  # which cut words at combining marks, and kept a run of kana whole


def opened(folder: RunFolder) -> Run:
    record, values = with_current_names(folder.read_record()), read_config(folder.config)
    data = record.get("data")
    if data and "notes" in data:
        data["notes"] = _with_todays_wording(data["notes"])
    for stage in record["stages"].values():
        stage.get("settings", {}).pop("knn.adaptive", None)
    if record["format"] == RUN_FORMAT and (
        not data or ("contents" in data and data["audit"] == AUDIT_REVISION)
    ):
        return Run(folder, record, values)
    if record["format"] < 4:
        record["stages"] = _declared_stages(record, folder)
    _keep_sound_datastore(record, values["knn"])
    return OlderRun(folder, record | {"format": RUN_FORMAT}, values)


def _keep_sound_datastore(record: Values, knn: Values) -> None:
    """Raise kNN's stages from revision 1 to 2, unless the fault that revision 2 fixed may have affected them.

    A large datastore takes hours to build, so `retort eval` and `retort add` should reuse a sound one.
    """
    stages = record["stages"]
    ran_on_cpu = any(stage.get("rounding", {}).get("device") == "cpu" for stage in stages.values())
    is_sound = {
        "datastore": ran_on_cpu or knn["transform"] == "none",  # a transform was read too early from a GPU
        "add": True,
        "index": knn["index"] != "auto" or (knn["probes"], knn["rerank"]) == (None, None),  # low recall
        "tune": record.get("precision", "32-true") == "32-true",  # logits were rounded to 16 bits
    }
    for name in is_sound.keys() & stages.keys():
        if is_sound[name] and stages[name].get("revision") == 1:
            stages[name]["revision"] = 2


def _with_todays_wording(notes: list[str]) -> list[str]:
    return [LOST if note == _FIRST_LOST else note for note in notes]


def read_config(path: Path) -> Values:
    """A saved config, with a value for any setting that is newer than the file."""
    try:
        saved = with_current_names(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(saved.get(group, {}), dict) for group in GROUPS):
        raise UserError(f"{path} is not a run's config.")
    # Every release has written this key near the end.
    if path.with_name("run.json").exists() and "log_text" not in saved.get("logger", {}):
        raise UserError(f"{path} is cut short. Restore it, or start a new run.")
    earlier: Values = {"model": _EARLIER_OPTIONS.get(saved.get("model", {}).get("_target_"), {})}
    if "systems" not in saved and "data" in saved:  # formats 1 to 3
        earlier["data"] = {"rigid_cuts": True}
        if saved["data"].get("reader") == "datamodules.corpora.custom.read":
            earlier["data"] |= _EARLIER_READING
            saved["data"]["respond_as"] = saved["data"].get("respond_as") or "any"
    if "revision" not in saved.get("model", {}):  # formats 1 to 4
        for options in saved.get("metrics", {}).values():
            _name_bertscore_layer(options or {})
    if "adaptive" in saved.get("knn", {}):
        saved["knn"] = _with_mixer(saved["knn"])
    values = merged(asdict(Config()), merged(earlier, saved))
    if not isinstance(values["data"]["references"], str):  # a reader's own option could have this name
        values["data"]["references"] = None
    return values


def _name_bertscore_layer(options: Values) -> None:
    """Write down the last layer, which earlier releases took for a model with no tuned layer."""
    if options.get("_target_") == _BERTSCORE and options.get("model") and options.get("layer") is None:
        from evaluation.learned.bertscore import LAYERS  # which loads torch

        if Path(options["model"]).name not in LAYERS:
            options["layer"] = -1


def _with_mixer(knn: Values) -> Values:
    """From before mixers and transforms. A run without kNN has no keys, and gets today's if it adds some."""
    if knn.pop("adaptive"):
        knn["_target_"] = "retrieval.meta_k.MetaK"
    elif knn.get("enabled"):
        knn |= {"max_k": 64, "by_distance": False}
        if None not in map(knn.get, ("k", "weight", "temperature")) and knn.get("tune_examples", 0) is None:
            del knn["tune_examples"]  # nothing was tuned, so it is the same method as today's
    if knn.get("enabled"):
        return knn | {"transform": "none"}
    return knn | {"key_layer": "auto"} if knn.get("key_layer") == "final" else knn


def _declared_stages(record: Values, folder: RunFolder) -> Values:
    """Formats 1 to 3 listed only the stages' times. Revision 0 is reused by no other run."""
    times, stages = record["stages"], Values()
    tested = [*(read_json(folder.metrics).get("systems", ()) if folder.metrics.is_file() else ())]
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
        reads = ["data", "model.name", "decode", *["knn"] * (base == "knn"), *["rerank"] * bool(reranker)]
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


class OlderRun(Run):
    """Of an older format, or with the flags of an older audit. What it lacks is worked out in memory."""

    def __init__(self, folder: RunFolder, record: Values, saved: Values) -> None:
        super().__init__(folder, record, saved)
        self._has_corpus = folder.corpus.is_file() and "prepare" in self.stages  # a copy may lack it
        # The first release has neither key.
        self._has_novel_flags = "references" in record or "imported" in record

    def upgrade(self) -> None:
        folder, entries = self.folder, Values()
        if self._has_corpus:
            entries = {
                "data": describe_data(self.corpus, self.config.data.turns)
                | {"notes": self.record["data"]["notes"]}
            }
            entries["labels"] = asdict(self.training_labels)
            has_new_flags = entries["data"]["contents"] != self.split_hashes
            # They ran with the stored flags. This run keeps them, and no other run may reuse them.
            for name, stage in self.stages.items():
                stage.pop("splits", None)
                if has_new_flags and name not in ("prepare", "fit", "datastore", "add"):
                    stage["revision"] = 0
        if folder.metrics.is_file():
            scores = self.scores()
            for system, rows in self._rescored[0].items():
                write_predictions(folder.predictions(system), rows)
            if "context" in self.stages and "context" in scores:
                write_json(folder.result("context"), scores["context"])
            write_json(folder.metrics, scores)
        if self._has_corpus:
            self.corpus.save(folder.corpus)
        write_text(folder.config, yaml.safe_dump(self.saved, sort_keys=False, allow_unicode=True))
        write_json(folder.record, self.record | entries)

    def ancestry(self, descendants: frozenset[Path]) -> ancestry.Ancestry:
        if self.stored_corpus.earlier is not None:
            return super().ancestry(descendants)
        pretrained = self.values["model"]["pretrained"]
        if self._is_child_of(pretrained):
            return ancestry.seen_by(pretrained, descendants | {self.folder.path.resolve()})
        had_other_data = any(note.startswith(_HAD_OTHER_DATA) for note in self.record["data"]["notes"])
        if had_other_data:
            return ancestry.Ancestry([], [LOST])
        return ancestry.Ancestry([], [ancestry.PRETRAINED] if pretrained else [])

    @property
    def has_seen_other_data(self) -> bool:
        notes = self.record["data"]["notes"]
        return super().has_seen_other_data or any(note.startswith(_HAD_OTHER_DATA) for note in notes)

    @cached_property
    def stored_corpus(self) -> AuditedCorpus:
        stored = AuditedCorpus.load(self.folder.corpus)
        return replace(stored, notes=_with_todays_wording(stored.notes))

    def _is_child_of(self, pretrained: str | None) -> bool:
        """Whether that is a run with the same vocabulary. The path may have come from a stranger."""
        folders = [self.folder, RunFolder(Path(pretrained or self.folder.record))]
        files = [folder.tokenizer / "tokenizer.json" for folder in folders if folder.record.is_file()]
        found = [read_json(file)["model"] for file in files if file.is_file()]
        return len(found) == 2 and found[0] == found[1]

    @cached_property
    def corpus(self) -> AuditedCorpus:
        stored, settings = self.stored_corpus, self.config.data
        if stored.earlier is None:
            dialogues, notes = self.ancestry(frozenset())
            stored = replace(
                stored.with_earlier(dialogues, settings.leak_threshold), notes=[*stored.notes, *notes]
            )
        corpus = stored.reaudited(settings)
        if "fit" in self.stages or not self.folder.last_checkpoint.exists() or not self._has_novel_flags:
            return corpus
        # A fit goes on choosing its checkpoint on the examples that it began with.
        kept = {
            name: getattr(corpus, name) | {"valid": getattr(self.stored_corpus, name)["valid"]}
            for name in ("leaked", "paraphrases")
        }
        return replace(corpus, **kept)

    @cached_property
    def split_hashes(self) -> dict[str, str]:
        return describe_data(self.stored_corpus, self.config.data.turns)["contents"]

    @cached_property
    def training_labels(self) -> TrainingLabels:
        if "labels" in self.record:
            return super().training_labels
        has_labels = self._has_corpus and self.config.data.labels
        return self.divided.training_labels if has_labels else TrainingLabels()

    def predictions(self, system: str) -> list[Prediction]:
        return self._rescored[0].get(system) or super().predictions(system)

    def scores(self) -> Values:
        return self._rescored[1]

    @cached_property
    def _rescored(self) -> tuple[dict[str, list[Prediction]], Values]:
        scores = super().scores()
        if model := scores.pop("bleurt_model", None):
            scores["metrics"] = {"bleurt": _FIRST_BLEURT | {"identity": model}} | scores.get("metrics", {})
        for metric in scores.get("metrics", {}).values():
            if value_range := _VALUE_RANGES.get(metric.get("settings", {}).get("_target_")):
                metric.setdefault("value_range", value_range)
        stored = [system for system in scores["systems"] if self.folder.predictions(system).exists()]
        if not self._has_corpus or not stored:
            return {}, scores
        systems = {system: annotated(Run.predictions(self, system), self.divided) for system in stored}
        if _FIRST_TOKENS in scores["signature"] and systems.keys() & BASELINES:
            systems |= {name: replies_of(baseline_of(self, name)) for name in BASELINES}
            scores["labelled_baselines"] = self.has_labelled_examples
        return systems, scored(self, systems, scores, {})

    @property
    def notes(self) -> list[str]:
        if not self._has_corpus:
            return super().notes
        old, new = self.stored_corpus, self.corpus
        subsets = ["leaked", *["novel"] * self._has_novel_flags]
        differs = [old.in_subset("test", name) != new.in_subset("test", name) for name in subsets]
        moved = sum(map(any, zip(*differs, strict=True)))
        note = (
            f"The leak flags of {self.folder.path} came from an older audit, and were worked out again. "
            f"Test dialogues that changed their subset: {moved:,}."
        )
        return [*super().notes, *[note] * bool(moved)]
