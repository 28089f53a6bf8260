"""The real examples and the models that the benchmarks run on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import hf_hub_download
from transformers import MBartConfig, MBartForConditionalGeneration, MBartTokenizer

from datamodules.datamodule import DialogueData
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.values import Values
from retort.experiment import make_data
from retort.run.folder import RunFolder
from retort_core.files import atomic_path

ROOT = Path(__file__).parents[2]
_FULL_DATA_LIMIT = "data.limit=1200"  # gives a kNN datastore of about 100,000 keys
_QUICK_FINE_TUNING = [
    "data.limit=60",
    "trainer.max_steps=25",
    "optim.warmup_steps=5",
    "knn.tune_examples=100",
]


def corpora_folder() -> Path:
    return Path(os.environ.get("RETORT_CORPORA", ROOT.parent / "shared" / "corpora"))


def corpus_root(name: str) -> list[str]:
    """Return `data.root` for a corpus in `corpora_folder()`, or no setting, so that Retort downloads it."""
    folder = corpora_folder() / name
    return [f"data.root={folder}"] if folder.is_dir() else []


def prepared(settings: list[str]) -> tuple[Values, DialogueData]:
    values = compose_config(parse_overrides(settings))
    data = make_data(values)
    data.setup()
    return values, data


def random_mbart_large(work: Path) -> Path:
    """Return the folder of a model with mBART-large's shape and tokenizer, but random weights.

    The values of the weights do not affect the speed.
    """
    folder = work / "random-mbart-large"
    if not folder.is_dir():
        with TemporaryDirectory() as vocabulary, atomic_path(folder) as temporary:
            # mBART and XLM-R share their SentencePiece model.
            shutil.copy(hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"), vocabulary)
            tokenizer = MBartTokenizer.from_pretrained(vocabulary)
            torch.manual_seed(0)
            config = MBartConfig(vocab_size=len(tokenizer), scale_embedding=True)
            MBartForConditionalGeneration(config).save_pretrained(temporary)
            tokenizer.save_pretrained(temporary)
    return folder


def fine_tuned_bart(work: Path, quick: bool) -> RunFolder:
    settings = ["experiment=bart_small", *corpus_root("xdailydialog-3lang"), "data.test_examples=16"]
    settings += _QUICK_FINE_TUNING if quick else [_FULL_DATA_LIMIT]
    return _cached_run(work / ("bart-quick" if quick else "bart"), settings)


def barely_tuned_gpt(work: Path) -> RunFolder:
    """Return a run of distilgpt2 with its whole vocabulary, and a datastore of 600 DailyDialog dialogues."""
    settings = [
        *("experiment=gpt_dailydialog_small", *corpus_root("dailydialog"), "model.trim_vocabulary=false"),
        *("data.turns=all", "data.limit=600", "data.test_examples=64", "knn.tune_examples=100"),
        *("trainer.max_steps=10", "optim.warmup_steps=2", "trainer.val_examples=16"),
    ]
    return _cached_run(work / "gpt", settings)


def _cached_run(path: Path, settings: list[str]) -> RunFolder:
    """Return the run in this folder, and train it first if it has not finished."""
    folder = RunFolder(path)
    if not folder.report.exists():
        command = [sys.executable, "-m", "retort", "train", *settings, f"run_dir={path}", "resume=true"]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return folder
