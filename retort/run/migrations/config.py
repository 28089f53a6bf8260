"""The migration of a saved config.yaml."""

from dataclasses import asdict
from pathlib import Path

import yaml

from conf.schema import Config
from lightning_modules.settings import ModelSettings
from retort.config.composition import GROUPS
from retort.config.values import Values, merged
from retort_core.errors import UserError
from retort_core.moved_classes import with_current_names

# Each method's options that older configs lack, at the values that reproduce how those runs trained.
_EARLIER_OPTIONS: dict[str, Values] = {
    "lightning_modules.methods.nexus.Nexus": {
        "state_weight": 1.0,
        "kl_weight": 1.0,
        "prior_share": 0.0,
        "code_trains_encoders": True,
    },
}
# Newer options of the custom corpus reader, at the values that give its earlier behaviour.
_EARLIER_READER_OPTIONS = {
    **dict.fromkeys(("time_column", "parent_column", "label_column"), "none"),
    **{"markers": "keep", "quotes": True},
}
_BERTSCORE = "evaluation.learned.bertscore.BertScore"


def read_config(path: Path) -> Values:
    """Read a saved config. Settings added since it was written get values that reproduce the run."""
    try:
        saved = with_current_names(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    if not isinstance(saved, dict) or not all(isinstance(saved.get(group, {}), dict) for group in GROUPS):
        raise UserError(f"{path} is not a run's config.")
    # Every release has written `logger.log_text` near the end, so a run's config without it was cut short.
    if path.with_name("run.json").exists() and "log_text" not in saved.get("logger", {}):
        raise UserError(f"{path} is truncated. Restore it, or start a new run.")
    earlier: Values = {"model": _EARLIER_OPTIONS.get(saved.get("model", {}).get("_target_"), {})}
    is_custom = saved.get("data", {}).get("reader") == "datamodules.corpora.custom.read"
    if is_custom and "systems" not in saved:  # run formats 1 to 3
        earlier["data"] = _EARLIER_READER_OPTIONS
        saved["data"]["respond_as"] = saved["data"].get("respond_as") or "any"
    if "revision" not in saved.get("model", {}):  # run formats 1 to 4
        for options in saved.get("metrics", {}).values():
            _pin_bertscore_layer(options or {})
    if "adaptive" in saved.get("knn", {}):
        saved["knn"] = _migrated_knn(saved["knn"])
    values = merged(asdict(Config()), merged(earlier, saved))
    # Before these settings were paths, a user's corpus reader could have options with their names.
    for key in ("references", "preferences"):
        if not isinstance(values["data"][key], str):
            values["data"][key] = None
    return values


def with_imported_file(values: Values, source: Values) -> Values:
    """Move run.json's description of imported replies (run formats 2 to 5) into the config.

    `source` is that description. It has the file's name, but not its path.
    """
    options = {
        "file": source["file"],
        "keep_marks": False,
        "hash": None if source["named"] else source["hash"],
    }
    model = ModelSettings(values["model"]["name"], "retort.pipeline.systems.imported.Imported")
    return values | {"model": asdict(model) | options}


def _pin_bertscore_layer(options: Values) -> None:
    """Pin BERTScore to the last layer, which earlier releases used for any model missing from `LAYERS`."""
    if options.get("_target_") == _BERTSCORE and options.get("model") and options.get("layer") is None:
        from evaluation.learned.bertscore import LAYERS  # imports torch

        if Path(options["model"]).name not in LAYERS:
            options["layer"] = -1


def _migrated_knn(knn: Values) -> Values:
    """Convert kNN settings that predate `knn._target_` and `knn.transform` to the current keys."""
    if knn.pop("adaptive"):
        knn["_target_"] = "retrieval.meta_k.MetaK"
    elif knn.get("enabled"):
        knn |= {"max_k": 64, "by_distance": False}
        if None not in map(knn.get, ("k", "weight", "temperature")) and knn.get("tune_examples", 0) is None:
            del knn["tune_examples"]  # with nothing to tune, today's default is equivalent
    if knn.get("enabled"):
        return knn | {"transform": "none"}
    return knn | {"key_layer": "auto"} if knn.get("key_layer") == "final" else knn
