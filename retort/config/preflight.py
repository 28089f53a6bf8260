"""Checks of settings against the backbone's shape, made before any weights load."""

from conf.schema import Config
from lightning_modules.backbones.backbone import Shape
from retort_core.errors import UserError


def check_against_model(config: Config, shape: Shape) -> None:
    if shape.overflows_float16 and config.trainer.precision == "16-mixed":
        raise UserError("T5 and mT5 give NaN with trainer.precision=16-mixed. Use bf16-mixed or 32-true.")
    shape.require_room_for_reply("decode.max_tokens", config.decode.max_tokens, config.data)
