"""Migration of checkpoints from earlier releases. `read_checkpoint` applies it to every file."""

from typing import Any

from retort_core.moved_classes import with_current_names

# With LoRA, the embeddings of added tokens are also trained. Earlier releases (run folder format 2) used a
# torch parametrisation for this, where peft is now used. `_PEFT_NAMES` maps the weights' old names to peft's.
_ADDED_ROWS = "parametrizations.weight.0.added_rows"
_PEFT_NAMES = {
    _ADDED_ROWS: "trainable_tokens_delta.default",
    "parametrizations.weight.original": "base_layer.weight",
    "bias": "base_layer.bias",
}


def migrated_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Rename a checkpoint's weights and its LightningModule's class to their current names, in place."""
    weights = checkpoint.get("state_dict", {})
    for module in [name.removesuffix(_ADDED_ROWS) for name in weights if name.endswith(_ADDED_ROWS)]:
        for old, new in _PEFT_NAMES.items():
            if module + old in weights:
                weights[module + new] = weights.pop(module + old)
    if spec := checkpoint.get("blueprint"):  # the saved ModelSpec, whose `method` names the class
        spec["method"] = with_current_names(spec["method"])
    return checkpoint
