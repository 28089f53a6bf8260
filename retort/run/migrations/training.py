"""The migration of `data.rigid_cuts` and `data.persona_key`, which runs of formats 1 to 5 could set.

A run's format is the version number of its folder's layout, which run.json stores.

The setting `rigid_cuts` chose an older rule for truncating inputs, which formats 1 to 3 always used. The
setting no longer exists. Instead, the key `fixed_cuts` in run.json makes a run keep the older rule.

`persona_key` named the field of a corpus file with the text that the model reads before a dialogue.
"""

import json

from retort.config.values import Values

_CUSTOM_READER = "datamodules.corpora.custom.read"


def migrated_config(values: Values) -> Values:
    """Remove both settings. `persona_key` becomes `grounding_key`, unless that is already set."""
    data = {key: value for key, value in values["data"].items() if key != "rigid_cuts"}
    if data["reader"] == _CUSTOM_READER and (persona_key := data.pop("persona_key", None)):
        data["grounding_key"] = data.get("grounding_key") or persona_key
    return values | {"data": data}


def migrated_record(record: Values, values: Values) -> Values:
    """Record the two settings' effects in run.json. `values` must still contain both settings.

    A stage's revision is the version number of the code that made its result. Revision 0 matches no current
    code, so no other run reuses that result. The migrated run itself still uses it.
    """
    if record["format"] > 5:
        return record
    old_data, new_data, stages = values["data"], migrated_config(values)["data"], record["stages"]
    if old_data["reader"] == _CUSTOM_READER and old_data.get("persona_key") and "prepare" in stages:
        stages["prepare"]["revision"] = 0  # so a resume uses the stored corpus, and does not read it again
        for stage in stages.values():
            if "data.grounding_key" in stage.get("settings", {}):
                stage["settings"]["data.grounding_key"] = json.dumps(new_data["grounding_key"])
    if record["format"] > 3 and not old_data.get("rigid_cuts"):
        return record
    if "fit" in stages:
        stages["fit"]["revision"] = 0
    return record | {"fixed_cuts": True}  # the tokenizer then truncates inputs as it did in training
