"""The model spec, which describes how to build a method and how to rebuild it from a checkpoint.

A method is a LightningModule, such as `Seq2Seq` or `Hdld`. The backbone is the model that it trains.
"""

import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter

from datamodules.tokens.tokenizer import DialogueTokenizer, TokenLayout
from evaluation.metric import Metric
from evaluation.scores.catalogue import METRICS
from lightning_modules.backbones.backbone import StockBackbone
from lightning_modules.backbones.lora import add_adapters
from lightning_modules.backbones.rebuilding import (
    as_backbone,
    blank_model,
    config_text,
    model_config,
    weight_ties,
)
from lightning_modules.settings import DecodeSettings, LoraSettings, OptimSettings
from retort_core.errors import UserError
from retort_core.plugins import full_name, is_built_in, options_schema


@dataclass(frozen=True)
class ModelSpec:
    """A method's class and settings. A checkpoint stores them as plain values under the key `blueprint`."""

    method: type
    optim: OptimSettings
    options: Any = None  # the method's extra `model.*` settings, if its constructor takes any
    seed: int = 0
    gradient_clip_val: float | None = None
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    metrics: Mapping[str, Metric] = field(default_factory=lambda: METRICS)  # not saved
    lora: LoraSettings = field(default_factory=LoraSettings)
    # `build` fills in the next two fields first, since the method's constructor may change the backbone.
    tokenizer: DialogueTokenizer | None = None
    backbone_metadata: dict[str, Any] | None = None  # the config and the names of tied weights; no tensors

    def build(self, backbone: StockBackbone) -> Any:
        """Build the method around `backbone`, after adding any LoRA adapters to the backbone."""
        spec = self.with_backbone_metadata(backbone)
        if self.lora.enabled:
            added_tokens = range(backbone.layout.first_new_id, len(backbone.tokenizer))
            add_adapters(backbone.model, self.lora, added_tokens, backbone.layout.template_tokens or ())
        options = {} if self.options is None else {"options": self.options}
        method = self.method(backbone, self.optim, **options)
        method.spec = spec
        return method

    def with_backbone_metadata(self, backbone: StockBackbone) -> "ModelSpec":
        """Return a copy that records this backbone's tokenizer, config and weight ties, but no weights."""
        metadata = {"config": config_text(backbone.model), "ties": weight_ties(backbone.model)}
        return replace(self, tokenizer=backbone.tokenizer, backbone_metadata=metadata)

    def rebuild(self) -> Any:
        """Build the method with random weights, which the caller replaces with a checkpoint's weights."""
        assert self.tokenizer is not None and self.backbone_metadata is not None
        model = blank_model(model_config(self.backbone_metadata["config"]), self.backbone_metadata["ties"])
        return self.build(as_backbone(model, self.tokenizer))

    def saved(self) -> dict[str, Any]:
        """Return the spec as plain values for a checkpoint. `restored` reverses this."""
        assert self.tokenizer is not None
        return {
            "method": full_name(self.method),
            "options": TypeAdapter(type(self.options)).dump_python(self.options, mode="json"),
            "optim": asdict(self.optim),
            "lora": asdict(self.lora),
            "seed": self.seed,
            "gradient_clip_val": self.gradient_clip_val,
            "decode": asdict(self.decode),
            "tokenizer": {"definition": self.tokenizer.definition, "layout": self.tokenizer.layout.saved()},
            "backbone": self.backbone_metadata,
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any], method: type) -> "ModelSpec":
        schema, tokenizer = options_schema(method), saved["tokenizer"]
        return cls(
            method,
            OptimSettings(**saved["optim"]),
            schema and TypeAdapter(schema).validate_python(saved["options"] or {}),
            saved["seed"],
            saved["gradient_clip_val"],
            DecodeSettings(**saved["decode"]),
            lora=LoraSettings(**saved["lora"]),
            tokenizer=DialogueTokenizer(tokenizer["definition"], TokenLayout.restored(tokenizer["layout"])),
            backbone_metadata=saved["backbone"],
        )


def saved_class(saved: Mapping[str, Any], asked: type) -> type:
    """Return the checkpoint's method class if it subclasses `asked`, and otherwise `asked`.

    `asked` is the class whose `load_from_checkpoint` was called. A user's class is found only if its module
    has already been imported, because this function never imports user code.
    """
    module, _, name = saved["method"].rpartition(".")
    saved_method = getattr(
        import_module(module) if is_built_in(module) else sys.modules.get(module), name, None
    )
    if isinstance(saved_method, type) and issubclass(saved_method, asked):
        return saved_method
    if saved_method is None and is_built_in(asked.__module__):
        raise UserError(
            f"This checkpoint was saved by {saved['method']}. Import that class, and call its "
            "load_from_checkpoint."
        )
    return asked
