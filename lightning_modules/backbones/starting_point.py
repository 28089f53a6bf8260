"""The tokenizer and backbone that training starts from: made from scratch, pretrained, or another run's."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, MBartConfig

from datamodules.tokens.tokenizer import DialogueTokenizer, train_subwords
from datamodules.tokens.trimming import trimmed
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.backbones.families import add_control_tokens, family_of
from lightning_modules.backbones.rebuilding import blank_model, model_config, model_with_weights
from lightning_modules.checkpoint_files import BEST_CHECKPOINT, read_checkpoint
from lightning_modules.settings import ModelSettings
from retort_core.errors import UserError

_SCRATCH_POSITIONS = 1024


@contextmanager
def _loading(pretrained: str) -> Iterator[str]:
    try:
        yield pretrained
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load model.pretrained={pretrained} as a folder or Hub id: {reason}"
        ) from error


def earlier_run(settings: ModelSettings) -> dict[str, Any] | None:
    """The best checkpoint of the run that `model.pretrained` names, if it names one."""
    if settings.pretrained is None or not Path(settings.pretrained, "run.json").is_file():
        return None
    return read_checkpoint(Path(settings.pretrained, BEST_CHECKPOINT), lazily=True)


def starting_shape(settings: ModelSettings) -> Shape:
    config = starting_config(settings)
    family = family_of(config)
    return Shape(
        EncoderDecoder, family.positions(config), family.decoder_layers(config), family.overflows_float16
    )


def starting_config(settings: ModelSettings) -> Any:
    """The backbone's `transformers` config, without loading any weights."""
    if settings.pretrained is None:
        config = MBartConfig(
            d_model=settings.width,
            encoder_layers=settings.layers,
            decoder_layers=settings.layers,
            encoder_attention_heads=settings.heads,
            decoder_attention_heads=settings.heads,
            encoder_ffn_dim=settings.feed_forward,
            decoder_ffn_dim=settings.feed_forward,
            max_position_embeddings=_SCRATCH_POSITIONS,
            # mBART's 0.02 suits a width near 1,000; a narrow model that starts so small learns slowly.
            init_std=0.64 * settings.width**-0.5,
        )
    elif (run := earlier_run(settings)) is not None:
        config = model_config(run["config"] if "config" in run else run["blueprint"]["backbone"]["config"])
    else:
        with _loading(settings.pretrained) as source:
            config = AutoConfig.from_pretrained(source)
    dropouts = (settings.dropout, settings.attention_dropout, settings.activation_dropout)
    config.update(family_of(config).dropouts(*dropouts))
    if hasattr(config, "decoder_layerdrop"):
        config.update({"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0})  # a skipped layer stops DDP
    return config


def starting_tokenizer(
    settings: ModelSettings, languages: Sequence[str], training_text: Iterable[str]
) -> DialogueTokenizer:
    config = starting_config(settings)
    if settings.pretrained is None:
        tokenizer = train_subwords(training_text, settings.vocabulary)
    elif earlier_run(settings) is not None:
        tokenizer = Tokenizer.from_str(
            DialogueTokenizer.load(Path(settings.pretrained, "tokenizer")).definition
        )
    else:
        tokenizer = _pretrained_tokenizer(settings.pretrained)
        if settings.trim_vocabulary:
            named = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos", "bos"))
            tokenizer = trimmed(tokenizer, training_text, fixed_ids=1 + max(number or 0 for number in named))
    return add_control_tokens(tokenizer, config, languages)


def _pretrained_tokenizer(pretrained: str) -> Tokenizer:
    with _loading(pretrained) as source:
        loaded: Any = AutoTokenizer.from_pretrained(source)
    tokenizer = loaded.backend_tokenizer
    # transformers makes a tokenizer of special tokens alone when it finds no tokenizer files.
    if tokenizer.get_vocab_size() - len(tokenizer.get_added_tokens_decoder()) < 8:
        raise UserError(f"model.pretrained={pretrained} has no tokenizer files.")
    return tokenizer


def starting_backbone(settings: ModelSettings, tokenizer: DialogueTokenizer) -> EncoderDecoder:
    config = starting_config(settings)
    if settings.pretrained is None:
        config.vocab_size = len(tokenizer)
        model = AutoModelForSeq2SeqLM.from_config(config)
    elif (run := earlier_run(settings)) is not None:
        if "config" in run:
            model = model_with_weights(config, run["state_dict"])
        else:  # the weights are the whole method's, and come once that is built
            model = blank_model(config, run["blueprint"]["backbone"]["ties"])
        if len(tokenizer) > tokenizer.layout.first_new_id:
            _fit_vocabulary(
                model, range(tokenizer.layout.first_new_id), max(len(tokenizer), config.vocab_size)
            )
    else:
        with _loading(settings.pretrained) as source:
            model = AutoModelForSeq2SeqLM.from_pretrained(source, config=config, dtype=torch.float32)
        known = range(tokenizer.layout.first_new_id)
        if settings.trim_vocabulary:
            ids = _pretrained_tokenizer(settings.pretrained).get_vocab()
            _fit_vocabulary(model, [ids[tokenizer.piece(token)] for token in known], len(tokenizer))
            # A config may name a language code here, whose id has moved. Decoding takes the layout's.
            model.config.decoder_start_token_id = next(iter(tokenizer.layout.decoder_prefixes.values()))[0]
        else:
            _fit_vocabulary(model, known, max(len(tokenizer), config.vocab_size))
    for parameter in model.parameters():
        # Views of a checkpoint's file would keep its embedding table in memory.
        parameter.data = parameter.data.clone()
    backbone = EncoderDecoder(model, tokenizer).train()
    if settings.gradient_checkpointing:
        backbone.checkpoint_layers()
    return backbone


@torch.no_grad()
def _fit_vocabulary(model: Any, old_ids: Sequence[int], size: int) -> None:
    """Keep the rows of the ascending `old_ids`, and fill up to `size` with rows near their mean.

    Not `resize_token_embeddings`: it replaces an untied output head, such as mT5's, with the embedding.
    """
    # Some checkpoints lack rows for their tokenizer's last ids.
    kept = torch.tensor([old for old in old_ids if old < model.config.vocab_size])
    added = size - len(kept)
    tables = [
        model.get_input_embeddings(),
        model.get_encoder().embed_tokens,
        model.get_decoder().embed_tokens,
    ]
    fitted: dict[int, nn.Parameter] = {}
    for module, weight in [(module, module.weight) for module in (*tables, model.lm_head)]:
        if id(weight) not in fitted:
            known = weight[kept]
            new = known.mean(dim=0) + 0.3 * known.std(dim=0) * torch.randn(added, known.shape[1])
            fitted[id(weight)] = nn.Parameter(torch.cat([known, new]))
        module.weight = fitted[id(weight)]
    for table in tables:
        table.num_embeddings = size
    model.lm_head.out_features = model.config.vocab_size = size
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = nn.functional.pad(model.final_logits_bias[:, kept], (0, added))
