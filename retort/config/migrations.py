"""Saved configs of earlier releases, lifted to today's settings with their meaning unchanged."""

from retort.config.values import Values, merged

# By method: options that are newer than some saved configs, at the values that those runs trained with.
_EARLIER_OPTIONS: dict[str, Values] = {
    "lightning_modules.rivals.nexus.Nexus": {
        "state_weight": 1.0,
        "kl_weight": 1.0,
        "prior_share": 0.0,
        "code_trains_encoders": True,
    },
}


def migrated(saved: Values) -> Values:
    """The saved values, with each setting that they lack and whose default would change the run."""
    options = _EARLIER_OPTIONS.get(saved.get("model", {}).get("_target_"), {})
    return merged({"model": options}, saved)
