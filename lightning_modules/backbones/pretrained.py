"""Loading the config, tokenizer and text model of a `transformers` checkpoint from a folder or the Hub."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from lightning_modules.backbones.rebuilding import backbone_kind
from retort_core.errors import UserError
from retort_core.hub import loading

# transformers can dequantise these formats without an extra package.
_DEQUANTISABLE = ("fp8", "mxfp4")
# Renames a multimodal checkpoint's text weights, so that they load into a text-only model.
_TEXT_KEY_MAPPING = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def _loading(pretrained: str) -> AbstractContextManager[None]:
    return loading(pretrained, "model.pretrained=")


def pretrained_config(pretrained: str, revision: str | None = None) -> Any:
    """Return the checkpoint's config. For a multimodal checkpoint, return the config of its text model."""
    with _loading(pretrained):
        full_config = AutoConfig.from_pretrained(pretrained, revision=revision)
        config: Any = full_config.get_text_config()
    if full_config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        config = full_config
    elif getattr(full_config, "tie_word_embeddings", False):
        config.tie_word_embeddings = True
    quantisation = getattr(full_config, "quantization_config", None) or getattr(
        config, "quantization_config", None
    )
    if quantisation:
        method = quantisation.get("quant_method", "bitsandbytes")  # early checkpoints name no method
        if method not in _DEQUANTISABLE:
            raise UserError(
                f"model.pretrained={pretrained} is quantised with {method}, but Retort needs "
                "floating-point weights. Set model.pretrained to the original, unquantised model."
            )
        config.quantization_config = quantisation | {"dequantize": True}
    return config


def pretrained_model(pretrained: str, config: Any, revision: str | None = None) -> Any:
    """Load the model in float32. `config` must come from `pretrained_config`."""
    with _loading(pretrained):
        is_multimodal = type(AutoConfig.from_pretrained(pretrained, revision=revision)) is not type(config)
        model, loading_info = backbone_kind(config).auto_class.from_pretrained(
            pretrained,
            revision=revision,
            config=config,
            dtype=torch.float32,
            # On a GPU, transformers would use kernels from the Hub. A model that is later rebuilt from a
            # run's checkpoint would not have them.
            use_kernels=False,
            key_mapping=_TEXT_KEY_MAPPING if is_multimodal else None,
            output_loading_info=True,
        )
    if is_multimodal and loading_info["missing_keys"]:
        raise UserError(
            f"Retort cannot find the text model's weights in model.pretrained={pretrained}: "
            f"it lacks {min(loading_info['missing_keys'])}."
        )
    return model.float()


def pretrained_tokenizer(pretrained: str, revision: str | None = None) -> Any:
    with _loading(pretrained):
        loaded: Any = AutoTokenizer.from_pretrained(pretrained, revision=revision)
        tokenizer = getattr(loaded, "backend_tokenizer", None)
        # If there are no tokenizer files, transformers returns a tokenizer with only special tokens.
        if tokenizer is None or tokenizer.get_vocab_size() - len(tokenizer.get_added_tokens_decoder()) < 8:
            raise FileNotFoundError("Found no tokenizer files that the tokenizers library reads.")
    return loaded
