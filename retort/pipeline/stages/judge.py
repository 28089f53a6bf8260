"""The stage that trains a judge, which is a learned metric of how well a reply fits its context.

The judge learns to rank true replies above wrong ones. It may also use a language model, to measure how much
the context raises a reply's likelihood. The stage belongs to a temporary run, and saves the judge in the
parent of that run's folder.
"""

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
from datamodules.examples import response_turns
from datamodules.settings import Task
from evaluation.judge.contrasts import WRONG, ContrastiveBatches, TaskDialogue
from evaluation.judge.judge import CORPUS, Judge
from evaluation.judge.likelihood import LikelihoodGain
from evaluation.judge.network import Network
from evaluation.pretrained import located
from lightning_modules.callbacks.checkpoints import LastCheckpoint
from lightning_modules.methods.judge import JudgeTraining
from retort.config.values import Values
from retort.pipeline.trainers import make_trainer
from retort.run.inputs import pretrained_hashes
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError
from retort_core.hub import commit_of

log = logging.getLogger(__name__)

_ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ENGLISH_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VALIDATION_BATCH = 128


class TrainJudge(Stage):
    name = "judge"
    settings = ("seed", "data", "model.pretrained", "model.revision", "optim", "trainer")
    splits = ("train",)
    needs = ("prepare",)
    is_never_redone = True

    def __init__(self, language_model: str | None) -> None:
        """Store --language-model, which may change on a resume. None means the run's, or else the default."""
        self.language_model = language_model
        self._likelihood_gain: LikelihoodGain | None = None

    def check(self, run: Run) -> None:
        default = _ENGLISH_LANGUAGE_MODEL if _encoder(run.config) == _ENGLISH_ENCODER else "none"
        name = self.language_model or run.record.get("language_model", default)
        if name != "none":
            self._likelihood_gain = LikelihoodGain(located("--language-model", name))
            self._likelihood_gain.check()

    def fixed_hashes(self, run: Run) -> dict[str, str | None]:
        encoder = pretrained_hashes(_encoder(run.config), _revision(run))
        return encoder | {"data.root.train": run.record["data"]["hashes"]["train"]}

    def has_progress(self, run: Run) -> bool:
        return run.folder.last_checkpoint.exists()

    def run(self, run: Run) -> None:
        config, encoder = run.config, _encoder(run.config)
        commit, language_model = (
            commit_of(encoder, _revision(run)),
            self._likelihood_gain.name if self._likelihood_gain else "none",
        )
        run.update(model_commit=commit, language_model=language_model)
        torch.manual_seed(config.seed)
        judge = Judge(Network(encoder, commit), self._likelihood_gain)
        train, valid = contrast_batches(run.corpus, config)
        log.info("Training a judge from %s, with the language model %s.", encoder, language_model)
        module = JudgeTraining(judge.network, config.optim, train)
        # The record holds no time or date. Scores are reused only while the hash of the judge's files stays
        # the same, so training the same judge again must give the same files.
        record = {
            "encoder": encoder,
            "encoder_commit": commit,
            "tasks": config.data.tasks,
            "corpus": config.data.name,
            "train_hash": run.record["data"]["hashes"]["train"],
            "seed": config.seed,
            "optim": asdict(config.optim),
            "steps": _fit(module, run),
            "validation": {"subset": "novel", **_validate(module, valid, config.trainer)},
        }
        save_training_text(run.corpus.splits["train"], run.folder.path.parent / CORPUS)
        judge.save(run.folder.path.parent, record)


def _encoder(config: Config) -> str:
    default = _ENGLISH_ENCODER if config.data.languages == ("en",) else _MULTILINGUAL_ENCODER
    return config.model.pretrained or default


def _revision(run: Run) -> str | None:
    return run.record.get("model_commit") or run.config.model.revision


def _fit(module: JudgeTraining, run: Run) -> int:
    """Train, from the last checkpoint if there is one. Return the total number of steps."""
    settings, checkpoint, per_epoch = run.config.trainer, run.folder.last_checkpoint, len(module.contrasts)
    steps, timer = settings.steps(per_epoch), Timer(settings.max_time)
    log.info("Training takes %s steps (%s per epoch).", f"{steps:,}", f"{per_epoch:,}")
    limits: Values = {"max_steps": steps, "max_epochs": math.ceil(steps / per_epoch), "limit_val_batches": 0}
    callbacks = [LastCheckpoint(checkpoint, settings.checkpoint_minutes, per_epoch), timer]
    trainer = make_trainer(
        settings, "Training", callbacks, gradient_clip_val=settings.gradient_clip_val, **limits
    )
    trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None)
    log.info("Training took %s seconds.", f"{timer.time_elapsed():,.0f}")
    return trainer.global_step


def _validate(
    module: JudgeTraining, valid: ContrastiveBatches | None, settings: TrainerSettings
) -> dict[str, float]:
    """Return, for each kind of wrong reply, the percentage that score below the true reply."""
    if valid is None:
        log.info("The judge is not validated, because too few validation dialogues are novel.")
        return {}
    (metrics,) = make_trainer(settings, "Validating", []).validate(module, valid, verbose=False)
    below = {name: round(metrics[f"valid/{name}"], 2) for name in WRONG if f"valid/{name}" in metrics}
    shares = ", ".join(f"{share:.1f}% of {name.replace('_', '-')}" for name, share in below.items())
    log.info("On novel validation dialogues, the judge ranks the true reply above %s replies.", shares)
    return below


def _for_task(dialogue: Dialogue, task: Task) -> TaskDialogue:
    """Return the dialogue's spoken turns, without any persona, document or message in the system role."""
    roles = dialogue.roles or [None] * len(dialogue)
    spoken = [turn for turn, role in enumerate(roles) if role != "system"]
    responses = {index - dialogue.grounded for index in response_turns(dialogue, task, "all")}
    contexts, replies = ([dialogue.utterances[language][turn] for turn in spoken] for language in task)
    return TaskDialogue(
        contexts, replies, [place for place, turn in enumerate(spoken) if place and turn in responses]
    )


def contrast_batches(
    corpus: AuditedCorpus, config: Config
) -> tuple[ContrastiveBatches, ContrastiveBatches | None]:
    """Return the training and validation batches.

    Validation uses only novel dialogues, which neither copy nor paraphrase training data. Its batches are
    None if a task has fewer than two.
    """

    def task_dialogues(dialogues: list[Dialogue]) -> list[list[TaskDialogue]]:
        return [
            [task_dialogue for dialogue in dialogues if (task_dialogue := _for_task(dialogue, task)).turns]
            for task in config.data.parsed_tasks
        ]

    novel = list(compress(corpus.splits["valid"], corpus.in_subset("valid", "novel")))
    train, valid = task_dialogues(corpus.splits["train"]), task_dialogues(novel)
    if not all(train):
        raise UserError(
            "A judge needs replies to utterances, but this corpus's replies answer only grounding text."
        )
    assert config.data.batch_size is not None
    return (
        ContrastiveBatches(train, config.data.batch_size, config.seed),
        ContrastiveBatches(valid, _VALIDATION_BATCH, 0) if min(map(len, valid)) > 1 else None,
    )
