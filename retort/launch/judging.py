"""Training a coherence judge on a corpus's training split."""

import logging
import math
from dataclasses import asdict
from itertools import compress

import torch
from lightning.pytorch.callbacks import Timer

from conf.schema import Config, TrainerSettings
from datamodules.audit.audited import AuditedCorpus
from datamodules.audit.judges import save_training_text
from datamodules.dialogue import Dialogue
from datamodules.examples import cut_splits, response_turns
from datamodules.settings import Task
from evaluation.judge.contrasts import WRONG, Contrasts, Talk
from evaluation.judge.judge import CORPUS, Judge
from evaluation.judge.likelihood import LikelihoodGain
from evaluation.judge.network import Network
from evaluation.pretrained import located
from lightning_modules.callbacks.checkpoints import LastCheckpoint
from lightning_modules.methods.judge import JudgeTraining
from retort.config.targets import read_corpus
from retort.config.typed import typed_config
from retort.config.values import Values
from retort.launch.judge_folder import JudgeFolder
from retort.pipeline.trainers import make_trainer
from retort_core.errors import UserError

log = logging.getLogger(__name__)

_ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ENGLISH_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VALIDATION_BATCH = 128


def train_judge(values: Values, folder: JudgeFolder, language_model: str | None) -> None:
    config = typed_config(values)
    corpus, settings = AuditedCorpus.audit(read_corpus(values), config.data), config.trainer
    cut_splits(corpus.splits, config.data)  # refuses a split without examples
    english = config.data.languages == ("en",)
    encoder = config.model.pretrained or (_ENGLISH_ENCODER if english else _MULTILINGUAL_ENCODER)
    usual = _ENGLISH_LANGUAGE_MODEL if encoder == _ENGLISH_ENCODER else "none"
    language_model = language_model or folder.began_with().get("language_model", usual)
    gain = None if language_model == "none" else LikelihoodGain(located("--language-model", language_model))
    if gain:
        gain.check()
    torch.manual_seed(config.seed)
    judge = Judge(Network(encoder), gain)
    train, valid = _batches(corpus, config)
    steps = settings.steps(len(train))
    log.info(
        "Training a judge from %s for %s steps, %s to an epoch.", encoder, f"{steps:,}", f"{len(train):,}"
    )
    log.info("Its language model is %s.", language_model)
    with folder.training(values, corpus.hashes["train"], gain.name if gain else "none"):
        module, timer = JudgeTraining(judge.network, config.optim, train), Timer(settings.max_time)
        saving = LastCheckpoint(folder.checkpoint, settings.checkpoint_minutes, len(train))
        limits: Values = {
            "max_steps": steps,
            "max_epochs": math.ceil(steps / len(train)),
            "limit_val_batches": 0,
        }
        trainer = make_trainer(
            settings, "Training", [saving, timer], gradient_clip_val=settings.gradient_clip_val, **limits
        )
        trainer.fit(module, ckpt_path=folder.checkpoint if folder.checkpoint.exists() else None)
        below = {} if valid is None else _validate(module, valid, settings)
        record = {
            "encoder": encoder,
            "tasks": config.data.tasks,
            "corpus": config.data.name,
            "train_hash": corpus.hashes["train"],
            "seed": config.seed,
            "optim": asdict(config.optim),
            "steps": trainer.global_step,
            "seconds": round(timer.time_elapsed()),
            "validation": {"subset": "novel", **below},
        }
        save_training_text(corpus.splits["train"], folder.path / CORPUS)
        judge.save(folder.path, record)
    if not below:
        log.info("Too few validation dialogues are novel to check the judge on.")
        return
    shares = ", ".join(f"{share:.1f}% of {name.replace('_', '-')}" for name, share in below.items())
    log.info("On novel validation dialogues, its network puts the true reply above %s replies.", shares)


def _validate(module: JudgeTraining, valid: Contrasts, settings: TrainerSettings) -> dict[str, float]:
    (figures,) = make_trainer(settings, "Validating", []).validate(module, valid, verbose=False)
    return {name: round(figures[f"valid/{name}"], 2) for name in WRONG if f"valid/{name}" in figures}


def _talk(dialogue: Dialogue, task: Task) -> Talk:
    """Return what the dialogue's speakers said, without its grounding and other system messages."""
    roles = dialogue.roles or [None] * len(dialogue)
    spoken = [turn for turn, role in enumerate(roles) if role != "system"]
    responses = {place - dialogue.grounded for place in response_turns(dialogue, task, "all")}
    contexts, replies = ([dialogue.utterances[language][turn] for turn in spoken] for language in task)
    return Talk(
        contexts, replies, [place for place, turn in enumerate(spoken) if place and turn in responses]
    )


def _batches(corpus: AuditedCorpus, config: Config) -> tuple[Contrasts, Contrasts | None]:
    """For training and for validation, which takes two novel dialogues: one lends the wrong replies."""

    def talks(dialogues: list[Dialogue]) -> list[list[Talk]]:
        return [
            [talk for one in dialogues if (talk := _talk(one, task)).turns]
            for task in config.data.parsed_tasks
        ]

    novel = list(compress(corpus.splits["valid"], corpus.in_subset("valid", "novel")))
    train, valid = talks(corpus.splits["train"]), talks(novel)
    if not all(train):
        raise UserError("A judge learns from replies to utterances, and these replies answer only grounding.")
    assert config.data.batch_size is not None
    return (
        Contrasts(train, config.data.batch_size, config.seed),
        Contrasts(valid, _VALIDATION_BATCH, 0) if min(map(len, valid)) > 1 else None,
    )
