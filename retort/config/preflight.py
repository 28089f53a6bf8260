"""Checks of settings against the backbone's shape, made before any weights load."""

from conf.schema import Config
from lightning_modules.backbones.backbone import Shape
from retort_core.errors import UserError

_LONGEST_PREFIX = 2


def check_against_model(config: Config, shape: Shape) -> None:
    if shape.overflows_float16 and config.trainer.precision == "16-mixed":
        raise UserError("T5 and mT5 give NaN with trainer.precision=16-mixed. Use bf16-mixed or 32-true.")
    require_room_for_reply(shape, "decode.max_tokens", config.decode.max_tokens)


def require_room_for_reply(shape: Shape, what: str, tokens: int) -> None:
    shape.require_positions(f"{what} plus the decoder's prefix", tokens + _LONGEST_PREFIX)
