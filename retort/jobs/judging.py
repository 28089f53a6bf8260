"""Training a coherence judge on a corpus's training split."""

import logging
import time
from dataclasses import asdict
from functools import lru_cache
from itertools import compress
from pathlib import Path

import torch

from conf.schema import Config, TrainerSettings
from datamodules.audit.audited import AuditedCorpus
from datamodules.contrasts import WRONG, Contrasts
from datamodules.examples import cut_splits
from evaluation.learned.judge import Judge, evened
from lightning_modules.judge import JudgeTraining
from retort.config.targets import read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.run.trainers import make_trainer

log = logging.getLogger(__name__)

_ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_VALIDATION_BATCH = 128


def train_judge(values: Values, folder: Path) -> None:
    start, config = time.monotonic(), typed_config(values)
    corpus, settings = AuditedCorpus.audit(read_corpus(values), config.data), config.trainer
    cut_splits(corpus.splits, config.data)  # refuses a split without examples
    english = config.data.languages == ("en",)
    encoder = config.model.pretrained or (_ENGLISH_ENCODER if english else _MULTILINGUAL_ENCODER)
    torch.manual_seed(config.seed)
    judge = Judge(encoder)
    train, valid = _batches(corpus, config)
    steps = settings.steps(len(train))
    log.info(
        "Training a judge from %s for %s steps, %s to an epoch.", encoder, f"{steps:,}", f"{len(train):,}"
    )
    limits: Values = {"max_steps": steps, "max_time": settings.max_time, "limit_val_batches": 0}
    module = JudgeTraining(judge, config.optim)
    trainer = make_trainer(settings, "Training", [], gradient_clip_val=settings.gradient_clip_val, **limits)
    trainer.fit(module, train)
    below = {} if valid is None else _validate(module, valid, settings)
    record = {
        "encoder": encoder,
        "tasks": config.data.tasks,
        "corpus": config.data.name,
        "train_hash": corpus.hashes["train"],
        "seed": config.seed,
        "optim": asdict(config.optim),
        "steps": trainer.global_step,
        "seconds": round(time.monotonic() - start),
        "validation": {"subset": "novel", **below},
    }
    judge.save(folder, record)
    if not below:
        log.info("Too few validation dialogues are novel to check the judge on.")
        return
    shares = ", ".join(f"{share:.1f}% of {name.replace('_', '-')}" for name, share in below.items())
    log.info("On novel validation dialogues, the true reply scores above %s replies.", shares)


def _validate(module: JudgeTraining, valid: Contrasts, settings: TrainerSettings) -> dict[str, float]:
    (figures,) = make_trainer(settings, "Validating", []).validate(module, valid, verbose=False)
    return {name: round(figures[f"valid/{name}"], 2) for name in WRONG if f"valid/{name}" in figures}


def _batches(corpus: AuditedCorpus, config: Config) -> tuple[Contrasts, Contrasts | None]:
    """For training and for validation, which takes two novel dialogues: one lends the wrong replies."""
    novel = list(compress(corpus.splits["valid"], corpus.in_subset("valid", "novel")))
    tasks, spell = config.data.parsed_tasks, lru_cache(1024)(evened)
    assert config.data.batch_size is not None
    return (
        Contrasts(corpus.splits["train"], tasks, config.data.batch_size, config.seed, spell),
        Contrasts(novel, tasks, _VALIDATION_BATCH, 0, spell, reshuffles=False) if len(novel) > 1 else None,
    )
