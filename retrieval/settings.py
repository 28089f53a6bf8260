"""The `knn.*` and `exemplars.*` settings."""

from dataclasses import dataclass
from typing import ClassVar

from retort_core.errors import require, require_choice

MIXER_KEYS = ("k", "weight", "temperature")
STORE_KEYS = ("key_layer", "transform", "key_width", "key_dtype", "dialogues", "tasks")
INDEX_KEYS = ("index", "probes", "rerank")


@dataclass
class KnnSettings:
    # The mixer that `_target_` names also receives these settings, if it has options with the same names.
    shared_options: ClassVar = MIXER_KEYS
    # Choosing `knn=...` on top of a saved config resets these keys, and keeps the datastore's settings.
    choice_keys: ClassVar = ("name", "enabled", "_target_", *MIXER_KEYS, *INDEX_KEYS)

    name: str = "tuned"
    enabled: bool = True
    _target_: str = "retrieval.interpolation.Interpolation"
    # The mixer chooses any of these three that is null.
    k: int | None = None
    weight: float | None = None
    temperature: float | None = None
    tune_on: str = "novel"
    tune_examples: int | None = 2000
    index: str = "auto"
    # The auto index starts from these two values, and raises them until its recall is high enough.
    probes: int | None = None
    rerank: int | None = None
    key_layer: str = "auto"
    transform: str = "learned"
    key_width: int = 256  # the maximum width of the keys under a learned transform
    key_dtype: str = "float16"
    dialogues: int | None = None
    tasks: list[str] | None = None

    def __post_init__(self) -> None:
        for key in ("k", "tune_examples", "probes", "key_width", "dialogues"):
            value = getattr(self, key)
            require(value is None or value > 0, f"knn.{key}", value, "at least 1")
        require(self.weight is None or 0 <= self.weight <= 1, "knn.weight", self.weight, "from 0 to 1")
        positive = self.temperature is None or self.temperature > 0
        require(positive, "knn.temperature", self.temperature, "above 0")
        require((self.rerank or 0) >= 0, "knn.rerank", self.rerank, "at least 0")
        require(self.tasks != [], "knn.tasks", self.tasks, "null, or one or more tasks")
        require_choice("knn.tune_on", self.tune_on, ("clean", "novel", "all"))
        require_choice("knn.key_layer", self.key_layer, ("auto", "final", "feed_forward"))
        require_choice("knn.transform", self.transform, ("none", "standardise", "learned"))
        require_choice("knn.key_dtype", self.key_dtype, ("float16", "float32"))


@dataclass
class ExemplarSettings:
    choice_keys: ClassVar = ("name", "_target_")

    name: str = "none"
    _target_: str | None = None
    count: int = 2
    train: bool = False

    def __post_init__(self) -> None:
        require(self.count > 0, "exemplars.count", self.count, "at least 1")
