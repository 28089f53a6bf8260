"""The type and default of every setting.

Each package defines the dataclasses of its settings. The YAML files contain only values that differ from
these defaults.
"""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.settings import HELD_OUT_SUBSETS, DataSettings
from lightning_modules.settings import (
    LIKELIHOOD_MONITORS,
    DecodeSettings,
    LoraSettings,
    ModelSettings,
    OptimSettings,
    RerankSettings,
)
from retort_core.errors import UserError, require, require_choice
from retrieval.settings import ExemplarSettings, KnnSettings

# The settings that a device preset, such as `trainer=ddp`, sets. They describe the machine. The other
# `trainer.*` settings describe the experiment.
DEVICE_KEYS = tuple(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy"))
# These settings, such as devices and logging, do not affect results. A run caches the output of each stage
# (such as fit or test), and changing one of these settings reruns no stage.
NO_EFFECT = (
    *DEVICE_KEYS,
    *("name", "run_dir", "resume", "config_dir", "experiment_name", "logger", "model.gradient_checkpointing"),
    *(f"trainer.{key}" for key in ("enable_progress_bar", "log_every_n_steps", "checkpoint_minutes")),
    *(f"trainer.{key}" for key in ("timeout_seconds", "profiler", "detect_anomaly", "compile")),
    *(f"metrics.llm_judge.{key}" for key in ("url", "concurrency", "timeout", "retries")),
    *(f"model.{key}" for key in ("concurrency", "timeout", "retries")),  # for model=api
    *(f"conversations.partner.{key}" for key in ("concurrency", "timeout", "retries")),
)
# The batch sizes that affect only floating-point rounding, that is, the last digits of a probability.
# Changing them reruns no stage either.
ROUNDING = ("data.device_tokens", "decode.batch_size")
# A resumed run may change these settings, even if a finished stage has used them. `data.root` is among them
# because a run identifies its corpus by content, not by path.
FREE_ON_RESUME = (*NO_EFFECT, *ROUNDING, "data.root", "trainer.max_time")
_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
MAX_CONVERSATION_TURNS = 500


def device_count(devices: str) -> int | None:
    """Return the number of devices that `trainer.devices` asks for, or None if it asks for all of them."""
    if devices in ("auto", "-1"):
        return None
    ids_or_count = json.loads(devices)
    return len(ids_or_count) if isinstance(ids_or_count, list) else ids_or_count


@dataclass
class TrainerSettings:
    accelerator: str = "auto"
    devices: str = "1"  # a count, "auto" for all, or a list such as [0,2]
    num_nodes: int = 1
    strategy: str = "auto"
    timeout_seconds: float = 1800  # how long a process waits for the others in distributed training
    precision: str = "auto"
    # Training ends when the first of these three limits is reached.
    max_epochs: int | None = 10
    max_steps: int | None = None
    max_time: str | None = None
    gradient_clip_val: float | None = 1.0
    val_check_interval: int | None = None  # in steps; null means once per epoch
    val_examples: int | None = None  # the most examples per task for validation perplexity; null means all
    val_replies: int = 100  # the most replies per task that validation generates and scores; 0 means none
    monitor: str = "perplexity"  # the validation score that picks the best checkpoint
    # The validation subset that `monitor` scores. `novel` dialogues do not copy or paraphrase training data.
    monitor_subset: str = "novel"
    # The number of validations without improvement before early stopping. If null, training never stops
    # early.
    patience: int | None = 3
    checkpoint_minutes: float = 30  # the longest time between saves of last.ckpt
    log_every_n_steps: int = 10
    enable_progress_bar: bool = True
    deterministic: bool = False
    fast_dev_run: Any = 0  # a number of batches, or true for one batch
    profiler: str | None = None
    detect_anomaly: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        require_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "gpu", "cuda", "mps"))
        require_choice("trainer.strategy", self.strategy, ("auto", "ddp"))
        devices = re.fullmatch(r"auto|-1|[1-9]\d*|\[\d+(, ?\d+)*\]", self.devices)
        require(bool(devices), "trainer.devices", self.devices, "a count, auto, or a list such as [0,2]")
        self.precision = _PRECISIONS.get(self.precision, self.precision)
        require_choice("trainer.precision", self.precision, ("auto", *_PRECISIONS.values()))
        # Lightning writes "no limit" as -1.
        self.max_epochs, self.max_steps = (None if n == -1 else n for n in (self.max_epochs, self.max_steps))
        counts = ("num_nodes", "max_epochs", "val_check_interval", "val_examples", "patience")
        for key in (*counts, "log_every_n_steps", "timeout_seconds"):
            value = getattr(self, key)
            require(value is None or value > 0, f"trainer.{key}", value, "above 0")
        for key in ("max_steps", "gradient_clip_val", "val_replies", "checkpoint_minutes"):
            require((getattr(self, key) or 0) >= 0, f"trainer.{key}", getattr(self, key), "at least 0")
        limited = (self.max_epochs, self.max_steps) != (None, None)
        require(limited, "trainer.max_epochs", "null", "set when trainer.max_steps is not")
        timed = self.max_time is None or re.fullmatch(r"\d+(:\d\d){3}", self.max_time)
        require(bool(timed), "trainer.max_time", self.max_time, "DD:HH:MM:SS")
        batches = {"true": "1", "false": "0"}.get(str(self.fast_dev_run).lower(), str(self.fast_dev_run))
        require(
            batches.isdecimal(),
            "trainer.fast_dev_run",
            self.fast_dev_run,
            "true, false or a number of batches",
        )
        self.fast_dev_run = int(batches)
        if self.profiler is not None:
            require_choice("trainer.profiler", self.profiler, ("simple", "advanced", "pytorch"))
            require(
                not self.fast_dev_run,
                "trainer.profiler",
                self.profiler,
                "null in a fast_dev_run, which saves no files",
            )
        require_choice("trainer.monitor_subset", self.monitor_subset, HELD_OUT_SUBSETS)
        has_replies = self.monitor in LIKELIHOOD_MONITORS or self.val_replies > 0
        require(has_replies, "trainer.val_replies", 0, f"above 0 to monitor {self.monitor}")

    def steps(self, per_epoch: int) -> int:
        """Return the number of training steps until `max_steps` or `max_epochs`, whichever comes first."""
        return min(
            limit
            for limit in (self.max_steps, self.max_epochs and self.max_epochs * per_epoch)
            if limit is not None
        )


@dataclass
class PairSettings:
    # If set, the run's reranker makes preference pairs on this many training contexts per task.
    count: int | None = None

    def __post_init__(self) -> None:
        require(self.count is None or self.count > 0, "pairs.count", self.count, "at least 1")


@dataclass
class LoggerSettings:
    name: str = "csv"
    project: str = "retort"
    entity: str | None = None
    group: str | None = None  # null means the experiment's name, or else the model and the corpus
    job_type: str | None = None
    offline: bool = False
    # Whether to upload dialogue text. If null, text is uploaded only for public corpora.
    log_text: bool | None = None
    log_model: bool = False  # whether to upload the config, the tokenizer and the best checkpoint

    def __post_init__(self) -> None:
        require_choice("logger.name", self.name, ("csv", "wandb", "tensorboard"))


@dataclass
class ApiOptions:
    """The settings of a model on a server with an OpenAI-compatible chat API."""

    url: str | None = None
    id: str | None = None  # the model's name on the server
    instruction: str | None = None  # a system prompt, in which {language} stands for the reply's language
    context_turns: int | None = None  # how many of the latest turns are sent; null means all
    alternate_roles: bool = False  # whether to send only alternating turns, starting with the user's
    fallback_reply: str | None = None  # replaces a refused reply; if null, a refusal stops the run
    concurrency: int = 8  # parallel calls
    timeout: float = 60  # seconds per call
    retries: int = 5
    extra_body: dict[str, Any] = field(default_factory=dict)  # additional fields for each request


@dataclass
class PartnerSettings(ApiOptions):
    """The other speaker with `conversations=partner`: a finished run (`run`), or a served model (`url`)."""

    max_tokens: int = 128  # the longest reply of a served model
    revision: str | None = None  # any new value makes Retort ignore the server's cached answers
    # The folder of a finished run or of an export. `conversations.partner=FOLDER` is short for this setting.
    run: str | None = None
    system: str | None = None  # which of that run's systems speaks; null means its model with all add-ons

    def __post_init__(self) -> None:
        require(self.max_tokens > 0, "conversations.partner.max_tokens", self.max_tokens, "at least 1")


@dataclass
class ConversationSettings:
    name: str = "none"  # `self` for self-chat, or `partner`
    count: int = 200  # the most conversations per task
    turns: int = 10  # how many turns the evaluated system writes in each conversation
    openings: str | None = None  # a file of openings; null means the starts of novel test dialogues
    tasks: list[str] | None = None  # null means all of data.tasks
    partner: PartnerSettings = field(default_factory=PartnerSettings)

    def __post_init__(self) -> None:
        require_choice("conversations.name", self.name, ("none", "self", "partner"))
        require(self.count > 0, "conversations.count", self.count, "at least 1")
        turns_range = f"from 1 to {MAX_CONVERSATION_TURNS}"
        require(0 < self.turns <= MAX_CONVERSATION_TURNS, "conversations.turns", self.turns, turns_range)
        partner, no_partner = self.partner, PartnerSettings()
        if self.name == "partner":
            is_run = partner.run and replace(partner, run=None, system=None) == no_partner
            is_served = partner.url and partner.id and not (partner.run or partner.system)
            if not (is_run or is_served):
                raise UserError(
                    "conversations=partner needs either a run or a server, and no setting of the other. Set "
                    "conversations.partner=FOLDER, or conversations.partner.url and conversations.partner.id."
                )
        elif partner != no_partner:
            raise UserError("The conversations.partner settings need conversations=partner.")
        sizes = ConversationSettings.count, ConversationSettings.turns
        if self.name == "none" and (self.openings or self.tasks or (self.count, self.turns) != sizes):
            raise UserError("The conversations settings do nothing by themselves. Add conversations=self.")


@dataclass
class Config:
    name: str | None = None
    seed: int = 0
    run_dir: str | None = None
    resume: bool = False
    experiment_name: str | None = None  # records the `experiment=` that the command chose
    config_dir: str | None = None  # records the command's `--config-dir`
    data: DataSettings = field(default_factory=DataSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    knn: KnnSettings = field(default_factory=KnnSettings)
    exemplars: ExemplarSettings = field(default_factory=ExemplarSettings)
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    rerank: RerankSettings = field(default_factory=RerankSettings)
    conversations: ConversationSettings = field(default_factory=ConversationSettings)
    # In these four groups, each entry maps a name to a class (`_target_`) and its settings. A system is a way
    # of replying, such as a reranker. A stage is a step of a run whose result is cached.
    systems: dict[str, Any] = field(default_factory=dict)
    stages: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)
    pairs: PairSettings = field(default_factory=PairSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    logger: LoggerSettings = field(default_factory=LoggerSettings)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, "seed", self.seed, "from 0 to 4294967295")
