"""Small random models of each family, and data to feed them."""

import string
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import hf_hub_download
from lightning.pytorch import Trainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    BlenderbotConfig,
    GPT2Config,
    LlamaConfig,
    MBart50Tokenizer,
    MBartConfig,
    MBartTokenizer,
    MT5Config,
    PreTrainedTokenizerFast,
    T5Config,
)

from datamodules.audit.audited import AuditedCorpus
from datamodules.corpora import demo
from datamodules.datamodule import DialogueData
from datamodules.dialogue import ReadRequest
from datamodules.settings import DataSettings
from datamodules.tokens.tokenizer import train_subwords
from datamodules.tokens.trimming import trimmed
from lightning_modules.backbones.starting_point import starting_backbone, starting_tokenizer
from lightning_modules.settings import ModelSettings

FAMILIES = ("scratch", "bart", "mbart-cc25", "mbart-50", "t5", "t5-unscaled", "mt5", "blenderbot")
NO_DROPOUT = {"dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}


def mbart_pieces():
    """XLM-R has mBART's SentencePiece model, whose 250,000 pieces would make even a small model slow."""
    path = hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    model = ModelProto.FromString(Path(path).read_bytes())
    texts = (file.read_text() for file in Path(demo.__file__).parent.glob("demo_data/*.txt"))
    characters = set("".join(texts) + string.printable)
    rare = [entry for entry in model.pieces[4000:] if entry.piece in characters]
    del model.pieces[4000:]
    model.pieces.extend(rare)
    return model.SerializeToString()


def real_tokenizer(family):
    if family.startswith("mbart"):
        with TemporaryDirectory() as folder:
            Path(folder, "sentencepiece.bpe.model").write_bytes(mbart_pieces())
            return (MBart50Tokenizer if "-50" in family else MBartTokenizer).from_pretrained(folder)
    return AutoTokenizer.from_pretrained(
        "facebook/bart-base" if family in ("bart", "blenderbot") else "google-t5/t5-small"
    )


def save_small_model(family, folder):
    """A random model with its family's real tokenizer, and every quirk of its real checkpoints."""
    tokenizer = real_tokenizer(family)
    torch.manual_seed(0)
    if "t5" in family:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        ids = {"vocab_size": len(tokenizer) + 28, "decoder_start_token_id": 0}
        config = (MT5Config if family == "mt5" else T5Config)(
            **sizes, **ids, tie_word_embeddings=family == "t5"
        )
    else:
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
        config = {"bart": BartConfig, "blenderbot": BlenderbotConfig}.get(family, MBartConfig)(
            **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
            d_model=16,
            vocab_size=len(tokenizer),
            scale_embedding=family != "bart",
            init_std=0.3,
            max_position_embeddings=1024,
            **{"pad_token_id": 1, "bos_token_id": 0, "decoder_start_token_id": 0}
            if family == "blenderbot"
            else {},
        )
    model = AutoModelForSeq2SeqLM.from_config(config)
    if family in ("mt5", "t5-unscaled"):
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=1, forced_bos_token_id=7)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_small_causal_model(family, folder):
    """GPT-2 with its own tokenizer, or Llama with SmolLM2's and its chat template. Both are cut down."""
    real = AutoTokenizer.from_pretrained(
        "distilbert/distilgpt2" if family == "gpt2" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    lines = [line for own in demo_corpus(None).splits["train"] for line in own.utterances["en"]]
    special = {name: getattr(real, name) for name in ("bos_token", "eos_token", "chat_template")}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=trimmed(real.backend_tokenizer, [*lines, "system\nassistant"], 0), **special
    )
    shared = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.3,
    }
    if family == "gpt2":
        config = GPT2Config(n_embd=16, n_layer=2, n_head=2, **shared)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = LlamaConfig(**sizes, num_key_value_heads=2, tie_word_embeddings=False, **shared)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sentencepiece_tokenizer(template, legacy):
    """`legacy` puts a space after each special token, as the first Llama tokenizers do."""
    pieces = Tokenizer.from_str(train_subwords(["[INST] It is Tom , a user [/INST]"] * 2, 300).to_str())
    if legacy:
        pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never" if legacy else "first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    pieces.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces, bos_token="<s>", eos_token="</s>", chat_template=template
    )


@cache
def demo_corpus(limit):
    corpus = demo.read(ReadRequest(None, ("de", "en", "it", "zh")))
    return AuditedCorpus.audit(corpus, DataSettings(limit=limit))


def small_model_settings(pretrained=None, **changes):
    sizes = {"width": 32, "layers": 2, "heads": 2, "feed_forward": 64, "vocabulary": 700}
    return ModelSettings(pretrained=pretrained and str(pretrained), **sizes | NO_DROPOUT | changes)


def small_setup(model=None, limit=6, corpus=None, **data_settings):
    """A backbone, and the DataModule that feeds it the first demo dialogues."""
    model = model or small_model_settings()
    settings = DataSettings(**data_settings)
    corpus = corpus or demo_corpus(limit)
    text = [
        line for d in corpus.splits["train"] for name in settings.languages for line in d.utterances[name]
    ]
    tokenizer = starting_tokenizer(model, settings.languages, text)
    torch.manual_seed(0)
    return starting_backbone(model, tokenizer), data_module(corpus, tokenizer, settings)


def data_module(corpus, tokenizer, settings):
    data = DialogueData(settings, read=None, make_tokenizer=None)
    data.use(corpus, tokenizer)
    return data


def quiet_trainer(**arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**{"accelerator": "cpu", "devices": 1, "enable_checkpointing": False} | quiet | arguments)


def train(method, data, steps, **arguments):
    quiet_trainer(max_steps=steps, limit_val_batches=0, **arguments).fit(method, data)
    return method.eval()
