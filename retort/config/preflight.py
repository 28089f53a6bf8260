"""Checks of settings against the model's config, made before any weights load."""

from conf.schema import Config
from lightning_modules.backbones.families import family_of
from retort_core.errors import UserError

_LONGEST_PREFIX = 2


def check_against_model(config: Config, model_config: object) -> None:
    family = family_of(model_config)
    if family.overflows_float16 and config.trainer.precision == "16-mixed":
        raise UserError("T5 and mT5 give NaN with trainer.precision=16-mixed. Use bf16-mixed or 32-true.")
    positions = family.positions(model_config)
    lengths = {
        "data.source_tokens plus data.future_tokens": config.data.source_tokens + config.data.future_tokens,
        "decode.max_tokens plus the decoder's prefix": config.decode.max_tokens + _LONGEST_PREFIX,
    }
    for keys, length in lengths.items():
        if positions is not None and length > positions:
            raise UserError(f"{keys} is {length}, and the model has only {positions} positions.")
