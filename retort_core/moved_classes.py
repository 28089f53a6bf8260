"""The old import paths of moved classes. Saved configs, checkpoints and scores may still contain them."""

import json
from typing import Any

_METHODS = "lightning_modules.methods"
_MOVED = {
    "lightning_modules.adalabel.AdaLabel": f"{_METHODS}.adalabel.AdaLabel",
    "lightning_modules.hdld.module.Hdld": f"{_METHODS}.hdld.module.Hdld",
    "lightning_modules.rivals.d2gpo.D2gpo": f"{_METHODS}.d2gpo.D2gpo",
    "lightning_modules.rivals.hred.Hred": f"{_METHODS}.hred.Hred",
    "lightning_modules.rivals.nexus.Nexus": f"{_METHODS}.nexus.Nexus",
    "lightning_modules.rivals.prophetchat.module.ProphetChat": f"{_METHODS}.prophetchat.module.ProphetChat",
    "lightning_modules.rivals.regdg.Regdg": f"{_METHODS}.regdg.Regdg",
    "retort.rerankers.mbr.Mbr": "retort.pipeline.systems.mbr.Mbr",
    "retort.rerankers.mmi.Mmi": "retort.pipeline.systems.mmi.Mmi",
    "retort.systems.mbr.Mbr": "retort.pipeline.systems.mbr.Mbr",
    "retort.systems.mmi.Mmi": "retort.pipeline.systems.mmi.Mmi",
    "retort.stages.embeddings.Embeddings": "retort.pipeline.stages.embeddings.Embeddings",
}
# A run saves each cached result's settings as JSON strings, so the paths also occur in double quotes.
_MOVED |= {json.dumps(old): json.dumps(new) for old, new in _MOVED.items()}


def with_current_names(saved: Any) -> Any:
    """Replace each old import path in a saved string, or in nested dicts, by the current one."""
    if isinstance(saved, dict):
        return {key: with_current_names(value) for key, value in saved.items()}
    return _MOVED.get(saved, saved) if isinstance(saved, str) else saved
