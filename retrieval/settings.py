"""The `knn.*` settings."""

from dataclasses import dataclass, replace

from retort_core.errors import UserError, require, require_choice


@dataclass
class KnnSettings:
    name: str = "tuned"
    enabled: bool = True
    # Whichever of these three is null is chosen on validation data.
    k: int | None = None
    weight: float | None = None
    temperature: float | None = None
    adaptive: bool = False
    tune_on: str = "novel"
    tune_examples: int | None = None
    index: str = "auto"
    # Whichever of these two is null, the auto index raises until its recall is good.
    probes: int | None = None
    rerank: int | None = None
    key_layer: str = "final"
    key_dtype: str = "float16"

    def __post_init__(self) -> None:
        for key in ("k", "tune_examples", "probes"):
            value = getattr(self, key)
            require(value is None or value > 0, f"knn.{key}", value, "at least 1")
        require(self.weight is None or 0 <= self.weight <= 1, "knn.weight", self.weight, "from 0 to 1")
        positive = self.temperature is None or self.temperature > 0
        require(positive, "knn.temperature", self.temperature, "above 0")
        require((self.rerank or 0) >= 0, "knn.rerank", self.rerank, "at least 0")
        require_choice("knn.tune_on", self.tune_on, ("clean", "novel", "all"))
        require_choice("knn.key_layer", self.key_layer, ("final", "feed_forward"))
        require_choice("knn.key_dtype", self.key_dtype, ("float16", "float32"))
        if self.adaptive and self.weight is not None:
            raise UserError("knn=adaptive chooses a weight for each token, so knn.weight must stay null.")

    def within(self, entries: int) -> "KnnSettings":
        """With k cut to a store's size."""
        return replace(self, k=self.k and min(self.k, entries))

    @property
    def needs_tuning(self) -> bool:
        return self.enabled and None in (self.k, self.weight, self.temperature)

    @property
    def most_neighbours(self) -> int:
        """How many neighbours tuning fetches."""
        return self.k or 64
