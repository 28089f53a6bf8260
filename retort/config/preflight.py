"""Checks of settings against the model's architecture (its `Shape`), made before any weights load."""

from conf.schema import Config
from datamodules.settings import DataSettings, Limits
from datamodules.tokens.limits import limits_for
from lightning_modules.backbones.backbone import Shape
from retort_core.errors import UserError


def _smallest_limits(config: Config, shape: Shape) -> Limits:
    return limits_for(config.data, shape.positions, causal=not shape.has_encoder)


def data_before_reading(config: Config, shape: Shape) -> DataSettings:
    """Return the data settings, for checks made before the corpus is read.

    A null length limit is later derived from the corpus. Here it gets the smallest value that it could have.
    """
    return config.data.within(_smallest_limits(config, shape))


def check_against_model(config: Config, shape: Shape, limits: Limits | None = None) -> None:
    """Refuse a precision or reply length that the model cannot handle.

    `limits` are the length limits stored with the run's tokenizer, if it has been made.
    """
    if shape.overflows_float16 and config.trainer.precision == "16-mixed":
        raise UserError("T5 and mT5 give NaN with trainer.precision=16-mixed. Use bf16-mixed or 32-true.")
    limits = limits or _smallest_limits(config, shape)
    shape.require_room_for_reply(
        "decode.max_tokens", config.decode.reply_limit(limits), config.data.within(limits)
    )
