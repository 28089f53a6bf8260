"""The initial tokenizer and backbone of a run: built from scratch, pretrained, or taken from another run.

The backbone is the language model that the run trains. A checkpoint of a plain `transformers` model has the
key `config`. A checkpoint of a whole LightningModule has the key `blueprint`, which says how to rebuild it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import MarianConfig, MBartConfig

from datamodules.tokens.chat_format import causal_tokenizer, with_controls
from datamodules.tokens.tokenizer import (
    ALL_CONTROLS,
    ControlTokenOptions,
    DialogueTokenizer,
    train_subwords,
    train_words,
    with_byte_fallback,
)
from datamodules.tokens.trimming import trimmed
from lightning_modules.backbones.backbone import Shape, StockBackbone
from lightning_modules.backbones.families import add_control_tokens
from lightning_modules.backbones.pretrained import pretrained_config, pretrained_model, pretrained_tokenizer
from lightning_modules.backbones.rebuilding import (
    as_backbone,
    backbone_kind,
    blank_model,
    model_config,
    model_with_weights,
    new_model,
)
from lightning_modules.backbones.vocabulary import fit_vocabulary
from lightning_modules.settings import ModelSettings
from lightning_modules.training.checkpoint_files import BEST_CHECKPOINT, read_checkpoint
from retort_core.errors import UserError

_SCRATCH_POSITIONS = 1024
_SCRATCH_CONFIGS: dict[str, Callable[..., Any]] = {
    "mbart": MBartConfig,
    # Marian is fairseq's Transformer: post-norm layers, sinusoidal positions and scaled embeddings.
    "fairseq": partial(
        MarianConfig,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=2,
        forced_eos_token_id=None,
    ),
}


def ancestor_checkpoint(settings: ModelSettings) -> dict[str, Any] | None:
    """Return the best checkpoint of the run that `model.pretrained` names, or None if it names no run."""
    if settings.pretrained is None or not Path(settings.pretrained, "run.json").is_file():
        return None
    return read_checkpoint(Path(settings.pretrained, BEST_CHECKPOINT), lazily=True)


def starting_shape(settings: ModelSettings) -> Shape:
    """Return the backbone's properties, such as its maximum length, without loading any weights."""
    config = starting_config(settings)
    return backbone_kind(config).shape_of(config)


def starting_config(settings: ModelSettings) -> Any:
    """Return the backbone's `transformers` config, without loading any weights."""
    if settings.revision is not None and (settings.pretrained is None or Path(settings.pretrained).is_dir()):
        raise UserError("model.revision needs model.pretrained to be a Hub id. Set model.revision=null.")
    if settings.pretrained is None:
        config = _SCRATCH_CONFIGS[settings.scratch_shape](
            d_model=settings.width,
            encoder_layers=settings.layers,
            decoder_layers=settings.layers,
            encoder_attention_heads=settings.heads,
            decoder_attention_heads=settings.heads,
            encoder_ffn_dim=settings.feed_forward,
            decoder_ffn_dim=settings.feed_forward,
            max_position_embeddings=_SCRATCH_POSITIONS,
            # mBART's 0.02 suits a width near 1,000. A narrow model learns slowly from weights so small.
            init_std=0.64 * settings.width**-0.5,
        )
    elif (checkpoint := ancestor_checkpoint(settings)) is not None:
        config = model_config(
            checkpoint["config"] if "config" in checkpoint else checkpoint["blueprint"]["backbone"]["config"]
        )
    else:
        config = pretrained_config(settings.pretrained, settings.revision)
    dropouts = (settings.dropout, settings.attention_dropout, settings.activation_dropout)
    config.update(backbone_kind(config).training_config(config, *dropouts))
    return config


def starting_tokenizer(
    settings: ModelSettings,
    languages: Sequence[str],
    training_text: Iterable[str],
    controls: ControlTokenOptions = ALL_CONTROLS,
) -> DialogueTokenizer:
    """Build or load the tokenizer. The vocabulary is never trimmed for a model that will not be trained."""
    config = starting_config(settings)
    tokenizer = _tokenizer_for(config, settings, languages, training_text, controls)
    return tokenizer.with_layout(positions=backbone_kind(config).shape_of(config).positions, limits=None)


def _tokenizer_for(
    config: Any,
    settings: ModelSettings,
    languages: Sequence[str],
    training_text: Iterable[str],
    controls: ControlTokenOptions,
) -> DialogueTokenizer:
    trims = settings.trim_vocabulary and controls.will_train
    if settings.pretrained is None:
        learn = train_words if settings.scratch_tokens == "words" else train_subwords
        return add_control_tokens(learn(training_text, settings.vocabulary), config, languages)
    run_tokenizer = ancestor_checkpoint(settings) and DialogueTokenizer.load(
        Path(settings.pretrained, "tokenizer")
    )
    if not config.is_encoder_decoder:
        base = run_tokenizer or causal_tokenizer(
            pretrained_tokenizer(settings.pretrained, settings.revision),
            training_text,
            trims,
            controls.will_train,
        )
        return with_controls(base, languages, controls)
    if run_tokenizer:
        tokenizer = Tokenizer.from_str(run_tokenizer.definition)
    else:
        loaded = pretrained_tokenizer(settings.pretrained, settings.revision)
        tokenizer = with_byte_fallback(loaded.backend_tokenizer)
        if trims:
            special_ids = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos", "bos"))
            tokenizer = trimmed(
                tokenizer, training_text, fixed_ids=1 + max(number or 0 for number in special_ids)
            )
    return add_control_tokens(tokenizer, config, languages, controls.will_train)


def starting_backbone(settings: ModelSettings, tokenizer: DialogueTokenizer) -> StockBackbone:
    config, kept_ids = starting_config(settings), range(tokenizer.layout.first_new_id)
    if settings.pretrained is None:
        config.update(
            {name: len(tokenizer) for name in ("vocab_size", "decoder_vocab_size") if hasattr(config, name)}
        )
        model = new_model(config)
    elif (checkpoint := ancestor_checkpoint(settings)) is not None:
        if "config" in checkpoint:
            model = model_with_weights(config, checkpoint["state_dict"])
        else:  # the weights are those of a whole LightningModule, so they are loaded once it is built
            model = blank_model(config, checkpoint["blueprint"]["backbone"]["ties"])
        if len(tokenizer) > len(kept_ids):
            fit_vocabulary(model, kept_ids, max(len(tokenizer), config.vocab_size))
    else:
        model = pretrained_model(settings.pretrained, config, settings.revision)
        ids = pretrained_tokenizer(settings.pretrained, settings.revision).backend_tokenizer.get_vocab()
        if settings.trim_vocabulary and (len(kept_ids) < len(ids) or len(tokenizer) > len(kept_ids)):
            fit_vocabulary(model, [ids[tokenizer.piece(token)] for token in kept_ids], len(tokenizer))
            # The decoder's start token may be a language code, whose id changes when the vocabulary is
            # trimmed. Take the id from the tokenizer, as decoding does.
            for prefix in list(tokenizer.layout.decoder_prefixes.values())[:1]:
                model.config.decoder_start_token_id = prefix[0]
        elif len(tokenizer) > len(kept_ids):
            fit_vocabulary(model, kept_ids, max(len(tokenizer), config.vocab_size))
    for parameter in model.parameters():
        # Copy the weights out of the memory-mapped checkpoint. Otherwise the whole file, with its
        # untrimmed embedding table, would stay mapped.
        parameter.data = parameter.data.clone()
    backbone = as_backbone(model, tokenizer).train()
    backbone.check()
    if settings.gradient_checkpointing:
        backbone.checkpoint_layers()
    return backbone
