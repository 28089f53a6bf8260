"""What other settings mean for a run that exists: the stages that they outdate, and what is refused."""

from collections.abc import Callable, Collection, Iterable

from retort.config.effects import effect_of
from retort.config.values import Values, changed_keys, flatten
from retort.run.systems import SystemPlan
from retort_core.errors import UserError

TRAINING = ("prepare", "fit")
RETRIEVAL = ("datastore", "add", "index", "tune")


def rests_on(stage: str) -> set[str]:
    """The stages, as the table of effects names them, that this stage's result depends on."""
    chain = (*TRAINING, *RETRIEVAL)
    if stage in chain:
        return set(chain[: chain.index(stage) + 1])
    system = SystemPlan.named(stage.removeprefix("test "))  # for any other stage, that is the plain one
    return {*TRAINING, "test", *RETRIEVAL * system.retrieval, *["rerank"] * bool(system.reranker)}


def is_outdated(stage: str, keys: Iterable[str]) -> bool:
    return any({own.outdates, own.also_outdates} & rests_on(stage) for own in map(effect_of, keys))


def refuse_on_resume(saved: Values, values: Values, finished: Collection[str], run: object) -> None:
    def is_free(key: str) -> bool:
        effect = effect_of(key)
        in_use = effect.outdates in TRAINING or (effect.read_in_fit and "fit" not in finished)
        # Any stage that runs has the report written again.
        used = any(is_outdated(stage, [key]) for stage in finished if stage != "report")
        return effect.on_resume or not (in_use or used)

    reason = f"A resume cannot change the run in {run} (`retort eval` takes other knn and decode keys)"
    _refuse(saved, values, is_free, reason)


def refuse_on_eval(saved: Values, values: Values) -> None:
    reason = "eval tests the model and data that the run has"
    _refuse(saved, values, lambda key: not is_outdated("fit", [key]), reason)


def refuse_in_chat(saved: Values, values: Values) -> None:
    knn = values["knn"]

    def is_free(key: str) -> bool:
        effect = effect_of(key)
        if effect.outdates in RETRIEVAL and not knn["enabled"]:
            return True
        # A fixed value can take the place of a tuned one, but not the reverse, nor one of Meta-k's.
        needs_tuning = effect.outdates == "tune" and (knn["adaptive"] or flatten(values)[key] is None)
        return (effect.in_chat and not needs_tuning) or key == "config_dir"

    _refuse(saved, values, is_free, "These settings need a new run, from `retort eval`")


def _refuse(saved: Values, values: Values, is_free: Callable[[str], bool], reason: str) -> None:
    old, new = flatten(saved), flatten(values)
    if keys := [key for key in changed_keys(saved, values) if not is_free(key)]:
        changes = "; ".join(f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys)
        advice = " For other samples from the same model, set decode.seed." if "seed" in keys else ""
        raise UserError(f"{reason}: {changes}.{advice}")
