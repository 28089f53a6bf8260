"""The earliest stage that each setting outdates. Resume, eval, add, chat and compare all go by this."""

from dataclasses import dataclass

from conf.schema import DEVICE_KEYS


@dataclass(frozen=True)
class Effect:
    outdates: str | None  # a stage; "test" stands for every system's, and "rerank" for the reranked ones'
    also_outdates: str | None = None
    rounds: bool = False  # it outdates nothing, but may change the last digits
    read_in_fit: bool = False  # so it is fixed until fit has ended
    on_resume: bool = False  # a resume may change it all the same
    in_chat: bool = False  # a trained run may reply under another value


def _each(keys: str, effect: Effect) -> dict[str, Effect]:
    return dict.fromkeys(keys.split(), effect)


# A key without an entry takes its group's.
EFFECTS = {
    **_each("name run_dir resume config_dir logger", Effect(None)),
    **_each("trainer.enable_progress_bar trainer.log_every_n_steps trainer.checkpoint_minutes", Effect(None)),
    **_each("trainer.timeout_seconds trainer.profiler trainer.detect_anomaly", Effect(None)),
    **dict.fromkeys(DEVICE_KEYS, Effect(None, rounds=True)),
    **_each("data.device_tokens model.gradient_checkpointing trainer.compile", Effect(None, rounds=True)),
    "data": Effect("prepare"),
    "data.root": Effect("prepare", on_resume=True),  # which compares the text
    **_each("seed experiment_name model lora optim trainer callbacks", Effect("fit")),
    "trainer.max_time": Effect("fit", on_resume=True),
    **_each("knn.enabled knn.key_layer knn.key_dtype", Effect("datastore")),
    "knn.index": Effect("index"),
    **_each("knn.probes knn.rerank", Effect("index", in_chat=True)),
    "knn": Effect("tune"),
    **_each("knn.k knn.weight knn.temperature", Effect("tune", in_chat=True)),
    "decode": Effect("test", read_in_fit=True, in_chat=True),
    "decode.batch_size": Effect("test", on_resume=True, in_chat=True),
    "metrics": Effect("test", read_in_fit=True),
    "trainer.precision": Effect("test", also_outdates="datastore", read_in_fit=True, in_chat=True),
    **_each("data.test_examples data.test_labels data.references", Effect("test")),
    "rerank": Effect("rerank", in_chat=True),
}


def effect_of(key: str) -> Effect:
    return EFFECTS.get(key) or EFFECTS.get(key.partition(".")[0], Effect("fit"))
