"""The config, tokenizer and text model of a `transformers` checkpoint, in a folder or on the Hub."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from lightning_modules.backbones.rebuilding import backbone_kind
from retort_core.errors import UserError
from retort_core.hub import loading

# transformers turns these back into floats with no further package.
_DEQUANTISED = ("fp8", "mxfp4")
# From where a checkpoint with a vision part keeps its text model.
_TEXT_WEIGHTS = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def _loading(pretrained: str) -> AbstractContextManager[None]:
    return loading(pretrained, "model.pretrained=")


def pretrained_config(pretrained: str, revision: str | None = None) -> Any:
    """That of the text model, for a checkpoint that also has a part for images or sound."""
    with _loading(pretrained):
        whole = AutoConfig.from_pretrained(pretrained, revision=revision)
        config: Any = whole.get_text_config()
    if whole.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        config = whole
    elif getattr(whole, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    quantisation = getattr(whole, "quantization_config", None) or getattr(config, "quantization_config", None)
    if quantisation:
        method = quantisation.get("quant_method", "bitsandbytes")  # its first checkpoints name none
        if method not in _DEQUANTISED:
            raise UserError(
                f"model.pretrained={pretrained} is quantised with {method}, and Retort needs floating-point "
                "weights. Name the model that it was made from."
            )
        config.quantization_config = quantisation | {"dequantize": True}
    return config


def pretrained_model(pretrained: str, config: Any, revision: str | None = None) -> Any:
    """`config` comes from `pretrained_config`."""
    with _loading(pretrained):
        is_part = type(AutoConfig.from_pretrained(pretrained, revision=revision)) is not type(config)
        model, report = backbone_kind(config).auto_class.from_pretrained(
            pretrained,
            revision=revision,
            config=config,
            dtype=torch.float32,
            # On a GPU, transformers would fetch kernels from the Hub, which the reopened run would lack.
            use_kernels=False,
            key_mapping=_TEXT_WEIGHTS if is_part else None,
            output_loading_info=True,
        )
    if is_part and report["missing_keys"]:
        raise UserError(
            f"Retort cannot find the text model's weights in model.pretrained={pretrained}: "
            f"it lacks {min(report['missing_keys'])}."
        )
    return model.float()


def pretrained_tokenizer(pretrained: str, revision: str | None = None) -> Any:
    with _loading(pretrained):
        loaded: Any = AutoTokenizer.from_pretrained(pretrained, revision=revision)
        tokenizer = getattr(loaded, "backend_tokenizer", None)
        # transformers makes a tokenizer of special tokens alone when it finds no tokenizer files.
        if tokenizer is None or tokenizer.get_vocab_size() - len(tokenizer.get_added_tokens_decoder()) < 8:
            raise FileNotFoundError("Found no tokenizer files that the tokenizers library reads.")
    return loaded
