"""The differences between the encoder-decoder families: mBART, mBART-50, BART, BlenderBot, Marian and T5."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn

from datamodules.tokens.tokenizer import ControlTokenOptions, DialogueTokenizer, TokenLayout, add_controls
from retort_core.errors import UserError


class Family(ABC):
    """How to reach the layers, config entries and special tokens of one kind of encoder-decoder."""

    model_types: tuple[str, ...]
    overflows_float16 = False
    # The next three attributes are suffixes of module names.
    cross_attention_kv_projections: tuple[str, ...]  # cross-attention's key and value projections
    feed_forward_inputs: tuple[str, ...]
    feed_forward_output: str

    def language_tag(self, language: str, tokenizer: Tokenizer) -> str:
        return f"<language:{language}>"

    def source_start(self, config: Any) -> list[int]:
        """Return the ids that begin every encoder input."""
        return []

    def embed(self, encoder: Any, ids: Tensor) -> Tensor:
        return encoder.embed_tokens(ids)

    @abstractmethod
    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        """Return the ids that begin every decoder input. `tag` is the response language's token id."""

    @abstractmethod
    def dropouts(self, dropout: float, attention: float, activation: float) -> dict[str, float]:
        """Return the config entries that set these dropout rates."""

    @abstractmethod
    def dropout(self, config: Any) -> float: ...

    @abstractmethod
    def positions(self, config: Any) -> int | None:
        """Return the maximum sequence length, or None if there is no limit."""

    @abstractmethod
    def decoder_layers(self, config: Any) -> int: ...

    @abstractmethod
    def logits(self, model: Any, states: Tensor) -> Tensor: ...

    @abstractmethod
    def layers(self, stack: Any) -> nn.ModuleList:
        """Return the layers of `stack`, which is the encoder or the decoder."""

    @abstractmethod
    def feed_forward(self, layer: Any) -> nn.Module:
        """Return the module that receives the input of the layer's feed-forward block."""

    @abstractmethod
    def cross_attention(self, layer: Any) -> nn.Module: ...


class Bart(Family):
    model_types: tuple[str, ...] = ("bart",)
    cross_attention_kv_projections = ("encoder_attn.k_proj", "encoder_attn.v_proj")
    feed_forward_inputs = (".fc1",)
    feed_forward_output = ".fc2"

    def source_start(self, config: Any) -> list[int]:
        return [config.bos_token_id]

    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        return [config.eos_token_id, config.bos_token_id]

    def dropouts(self, dropout: float, attention: float, activation: float) -> dict[str, float]:
        return {"dropout": dropout, "attention_dropout": attention, "activation_dropout": activation}

    def dropout(self, config: Any) -> float:
        return float(config.dropout)

    def positions(self, config: Any) -> int | None:
        return int(config.max_position_embeddings)

    def decoder_layers(self, config: Any) -> int:
        return int(config.decoder_layers)

    def logits(self, model: Any, states: Tensor) -> Tensor:
        return nn.functional.linear(states, model.lm_head.weight, model.final_logits_bias[0])

    def layers(self, stack: Any) -> nn.ModuleList:
        return stack.layers

    def feed_forward(self, layer: Any) -> nn.Module:
        return layer.fc1

    def cross_attention(self, layer: Any) -> nn.Module:
        return layer.encoder_attn


class Mbart(Bart):
    model_types = ("mbart",)

    def language_tag(self, language: str, tokenizer: Tokenizer) -> str:
        codes = (token.content for token in tokenizer.get_added_tokens_decoder().values())
        matching = [code for code in codes if re.fullmatch(rf"{language}_[A-Z]{{2}}", code)]
        return matching[0] if matching else super().language_tag(language, tokenizer)

    def source_start(self, config: Any) -> list[int]:
        return []

    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        if tag is None:
            raise UserError(
                "This mBART model has no language code for a language in data.tasks. A new code must be "
                "learned in training, so set trainer.max_steps above 0."
            )
        # mBART and mBART-50 share a model type, but only mBART-50 has a code for Afrikaans.
        is_mbart_50 = tokenizer.token_to_id("af_ZA") is not None
        return [config.eos_token_id, tag] if is_mbart_50 else [tag]


class BlenderBot(Bart):
    model_types = ("blenderbot",)

    def source_start(self, config: Any) -> list[int]:
        return []

    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        return [config.bos_token_id]


class Marian(Bart):
    model_types = ("marian",)

    def source_start(self, config: Any) -> list[int]:
        return []

    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        return [config.eos_token_id if tag is None else tag]

    def embed(self, encoder: Any, ids: Tensor) -> Tensor:
        return encoder.embed_tokens(ids) * encoder.embed_scale


class T5(Family):
    model_types = ("t5", "mt5")
    overflows_float16 = True
    cross_attention_kv_projections = ("EncDecAttention.k", "EncDecAttention.v")
    feed_forward_inputs = (".wi", ".wi_0", ".wi_1")
    feed_forward_output = ".wo"

    def decoder_prefix(self, config: Any, tag: int | None, tokenizer: Tokenizer) -> list[int]:
        return [config.pad_token_id]

    def dropouts(self, dropout: float, attention: float, activation: float) -> dict[str, float]:
        return {"dropout_rate": dropout}

    def dropout(self, config: Any) -> float:
        return float(config.dropout_rate)

    def positions(self, config: Any) -> int | None:
        return None

    def decoder_layers(self, config: Any) -> int:
        return int(config.num_decoder_layers)

    def logits(self, model: Any, states: Tensor) -> Tensor:
        scaled = getattr(model.config, "scale_decoder_outputs", False)
        return model.lm_head(states * model.config.d_model**-0.5 if scaled else states)

    def layers(self, stack: Any) -> nn.ModuleList:
        return stack.block

    def feed_forward(self, layer: Any) -> nn.Module:
        return layer.layer[-1].DenseReluDense

    def cross_attention(self, layer: Any) -> nn.Module:
        return layer.layer[1].EncDecAttention


def family_of(config: Any) -> Family:
    families = (Bart(), Mbart(), BlenderBot(), Marian(), T5())
    for family in families:
        if config.model_type in family.model_types:
            return family
    known = ", ".join(name for family in families for name in family.model_types)
    raise UserError(
        f"model.pretrained is a {config.model_type} model, which Retort does not support. Choose a causal "
        f"model, or one of these encoder-decoders: {known}."
    )


def add_control_tokens(
    tokenizer: Tokenizer, config: Any, languages: Sequence[str], will_train: bool = True
) -> DialogueTokenizer:
    """Add tokens for the data's labels, such as emotions, and any missing language tags to `tokenizer`.

    If `will_train` is false, nothing is added, because the model could not learn a new token.
    """
    family, first_new_id = family_of(config), tokenizer.get_vocab_size()
    names = {language: family.language_tag(language, tokenizer) for language in languages}
    labels, tags = add_controls(tokenizer, names, ControlTokenOptions(will_train=will_train))
    layout = TokenLayout(
        pad=config.pad_token_id,
        eos=config.eos_token_id,
        source_start=family.source_start(config),
        labels=labels,
        language_tags=tags,
        decoder_prefixes={
            name: family.decoder_prefix(config, tags.get(name), tokenizer) for name in languages
        },
        first_new_id=first_new_id,
    )
    return DialogueTokenizer(tokenizer.to_str(), layout)
