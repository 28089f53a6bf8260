"""The migration of `data.rigid_cuts` and `data.persona_key`, which runs of formats 1 to 5 could set."""

from retort.config.values import Values, merged

_CUSTOM_READER = "datamodules.corpora.custom.read"


def migrated_config(values: Values) -> Values:
    """Remove both settings. The persona's field becomes the grounding's, unless that is set too."""
    data = {key: value for key, value in values["data"].items() if key != "rigid_cuts"}
    if data["reader"] == _CUSTOM_READER and (persona_key := data.pop("persona_key", None)):
        data["grounding_key"] = data.get("grounding_key") or persona_key
    return values | {"data": data}


def migrated_record(record: Values, values: Values) -> Values:
    """Keep in run.json what the two settings did. `values` are the run's settings before they are removed.

    A stage that gets revision 0 keeps its result in this run, and no other run reuses that result.
    """
    data, unrepeatable = values["data"], []
    if record["format"] < 4 or data.get("rigid_cuts"):
        record = record | {"fixed_cuts": True}  # for the tokenizer's layout
        unrepeatable.append("fit")
    if data["reader"] == _CUSTOM_READER and data.get("persona_key"):
        unrepeatable.append("prepare")  # so a resume uses the stored corpus, and does not read it again
    return merged(
        record, {"stages": {name: {"revision": 0} for name in unrepeatable if name in record["stages"]}}
    )
