"""The `knn.*` and `exemplars.*` settings."""

from dataclasses import dataclass
from typing import ClassVar

from retort_core.errors import require, require_choice

# The names of the `knn.*` settings that configure the mixer, the datastore and the index. The mixer is the
# class that combines the model's next-token distribution with the retrieved neighbours.
MIXER_KEYS = ("k", "weight", "temperature")
STORE_KEYS = ("key_layer", "transform", "key_width", "key_dtype", "dialogues", "tasks")
INDEX_KEYS = ("index", "probes", "rerank")


@dataclass
class KnnSettings:
    # `_target_` names the mixer's class. The settings in `shared_options` fill its options of the same names.
    shared_options: ClassVar = MIXER_KEYS
    # Choosing a preset with `knn=...` on top of a saved config resets the settings in `choice_keys`.
    # The datastore's settings are kept.
    choice_keys: ClassVar = ("name", "enabled", "_target_", *MIXER_KEYS, *INDEX_KEYS)

    name: str = "tuned"
    enabled: bool = True
    _target_: str = "retrieval.interpolation.Interpolation"
    # If k, weight or temperature is null, the mixer tunes it or uses its own default.
    k: int | None = None
    weight: float | None = None
    temperature: float | None = None
    # The validation dialogues to tune on: `all`, `clean` (not near copies of training data) or `novel`
    # (clean, and not paraphrases of training data either).
    tune_on: str = "novel"
    tune_examples: int | None = 2000  # the most examples per task to tune on; null means all
    index: str = "auto"  # auto, exact or a faiss factory string
    # `index=auto` starts from `probes` and `rerank`, and raises them until recall is high enough.
    probes: int | None = None  # the number of IVF clusters that a query searches; null means 16
    # The search fetches `rerank * k` candidates and keeps the nearest k by exact distance. null means 3, and
    # 0 turns reranking off.
    rerank: int | None = None
    key_layer: str = "auto"  # the decoder layer whose states are stored
    transform: str = "learned"  # the linear map from such a state to a datastore key
    key_width: int = 256  # a key's maximum number of dimensions, if `transform` is `learned`
    key_dtype: str = "float16"
    dialogues: int | None = None  # the number of training dialogues to store; null means all
    tasks: list[str] | None = None  # the language pairs to store, such as en-en; null means all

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
    """The settings of exemplars: retrieved training examples that the model sees before a context."""

    choice_keys: ClassVar = ("name", "_target_")  # choosing `exemplars=...` resets these settings

    name: str = "none"
    _target_: str | None = None
    count: int = 2  # exemplars per context
    train: bool = False  # whether the model also sees exemplars in training and validation

    def __post_init__(self) -> None:
        require(self.count > 0, "exemplars.count", self.count, "at least 1")
