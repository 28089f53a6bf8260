"""What a GPU would do, counted on a pretend one."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback

from lightning_modules.knn.evidence import explain
from lightning_modules.knn.generator import KnnGenerator, Retriever
from lightning_modules.settings import DecodeSettings
from retort.experiment import build
from retrieval.datastore import Datastore, ShardWriter
from retrieval.indexing import index_store, open_search
from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.meta_k import MetaK, MetaKNetwork, MetaKOptions
from retrieval.mixing import placed
from retrieval.settings import KnnSettings
from retrieval.transforms import standardising
from tests.marks import for_release
from tests.pretend_device import DEVICE, Pretence, pretend_device, pretend_strategy
from tests.retort.real_runs import SMALL
from tests.retrieval.stores import CPU, PROVENANCE
from tests.small_models import quiet_trainer, small_model_settings, small_setup

METHODS = ["tiny", "hdld", "hred", *for_release("adalabel", "d2gpo", "regdg", "nexus", "prophetchat")]
DECODINGS = {
    "greedy": DecodeSettings(),
    "beam": DecodeSettings(beams=5),
    "sample": DecodeSettings(top_k=5, top_p=0.9, temperature=0.8),
    "ruled": DecodeSettings(beams=2, no_repeat_ngram=2, repetition_penalty=1.3, min_tokens=2),
}


def method_and_batch(*settings):
    method, data = build(*SMALL, "model.dropout=0", "data.limit=4", "decode.max_tokens=4", *settings)
    return method, data, next(iter(data.train_dataloader())).batches[0]


def losses_and_gradients(method, batch):
    torch.manual_seed(0)
    terms = method.loss_terms(batch)
    sum(terms.values()).backward()
    return terms, [own.grad for own in method.parameters() if own.grad is not None]


def assert_trains_alike(method, batch):
    """Gives the waits of one pass."""
    expected = losses_and_gradients(copy.deepcopy(method), batch)
    with pretend_device() as device:
        method, batch = method.to(DEVICE), move_data_to_device(batch, DEVICE)
        device.waits.clear()
        found = losses_and_gradients(method, batch)
        waits = device.waits.total()
        torch.testing.assert_close(move_data_to_device(found, CPU), expected, atol=1e-5, rtol=1e-4)
    return waits


@pytest.mark.parametrize("name", METHODS)
def test_every_method_trains_and_replies_as_on_the_cpu(name):
    method, data, batch = method_and_batch(
        f"model={name}", *["model.imagined_tokens=3"] * (name == "prophetchat")
    )
    for phase in method.configure_phases():
        method.begin_phase(phase.name)
        waits = assert_trains_alike(copy.deepcopy(method), batch)
        assert waits == 0 or name in ("hred", "nexus", "prophetchat")  # their shapes follow the utterances
    test = data.encoded("test").batch(np.arange(3))
    expected = method.responder().reply(test)
    with pretend_device(), torch.no_grad():
        assert method.to(DEVICE).responder().reply(move_data_to_device(test, DEVICE)) == expected


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("gpt2", "none"),
        ("llama", "default"),
        pytest.param("gpt2", "default", marks=pytest.mark.release),
        pytest.param("llama", "none", marks=pytest.mark.release),
    ],
)
def test_a_causal_model_waits_only_for_the_check_of_its_mask(causal_folders, kind, lora):
    folder = causal_folders[kind]
    method, data, batch = method_and_batch("model=gpt", f"model.pretrained={folder}", f"lora={lora}")
    on_cpu, test = copy.deepcopy(method).eval().backbone, data.encoded("test").batch(np.arange(3))
    assert assert_trains_alike(method, batch) <= 1
    decode = DecodeSettings(beams=2, max_tokens=4)
    with pretend_device():
        found = method.eval().backbone.candidates(move_data_to_device(test, DEVICE), decode, 1)
    assert [own[0].ids for own in found] == [own[0].ids for own in on_cpu.candidates(test, decode, 1)]


def test_a_host_tensor_in_a_loss_fails_and_a_boolean_index_counts():
    method, _, batch = method_and_batch()
    with pretend_device() as device:
        method, forward = method.to(DEVICE), move_data_to_device(batch, DEVICE).forward
        states = method.backbone.target_states(forward)
        with pytest.raises(RuntimeError, match="host tensor"):
            states * torch.ones(states.shape[1])
        device.waits.clear()
        forward.target.ids[forward.target.mask].sum().item()
    assert device.waits.total() == 2


@pytest.mark.parametrize("name", ["tiny", pytest.param("hdld", marks=pytest.mark.release)])
def test_a_step_of_several_passes_waits_twice(name):
    two_passes = ["data.batch_size=2", "data.device_tokens=20"]
    method, data, _ = method_and_batch(f"model={name}", *two_passes, "model.layers=1", "model.dropout=0.1")
    totals, passes = [], []

    class Count(Callback):
        def on_train_batch_start(self, trainer, module, step, _):
            totals.append(device.waits.total())
            passes.append(len(step.batches))

    trainer = quiet_trainer(
        accelerator="auto", strategy=pretend_strategy(), max_steps=3, limit_val_batches=0, callbacks=[Count()]
    )
    with pretend_device() as device:
        trainer.fit(method, data)
    assert min(passes) > 1 and np.diff(totals)[-1] == 2


def knn_chat(backbone, data, folder, index, adaptive=False):
    with torch.no_grad():
        states = backbone.token_states(data.encoded("train").batch(np.arange(40)).forward, "final")
    shard, settings = ShardWriter(folder / "shard", "float16"), KnnSettings(index=index)
    transform = standardising(states.keys)
    shard.add(0, transform(states.keys), states.tokens, np.tile([0, 0, 1, 0], (len(states.keys), 1)))
    store = Datastore.merge(folder / "store", [shard], PROVENANCE, "", transform)
    index_store(store, settings, CPU, lambda: store.transformed(states.keys[:4]))
    torch.manual_seed(0)
    mixer = MetaK(MetaKOptions(4)) if adaptive else Interpolation(InterpolationOptions(4, 0.5, 10.0))
    mixer.load({"meta_k": MetaKNetwork(4, 10.0).to_json(), "chosen": {}})

    def opened(_, device):
        return Retriever(store, open_search(store, settings, device), placed(mixer, device))

    return KnnGenerator(backbone, opened, "final")


SEARCHES = [("exact", False), ("Flat", False), ("exact", True)]
# These cover each decoding and each search. The other pairs are release checks.
USUAL = [
    ("greedy", "exact", True),
    ("beam", "Flat", False),
    ("sample", "exact", False),
    ("ruled", "exact", False),
]


@pytest.mark.parametrize(
    ("kind", "index", "adaptive"),
    [
        pytest.param(kind, *search, marks=() if (kind, *search) in USUAL else pytest.mark.release)
        for kind in DECODINGS
        for search in SEARCHES
    ],
)
def test_decoding_with_knn_waits_once_for_each_token(half_trained, tmp_path, kind, index, adaptive):
    backbone, data = copy.deepcopy(half_trained[0]), half_trained[1]
    batch, decode = data.encoded("test").batch(np.arange(0, 48, 4)), replace(DECODINGS[kind], max_tokens=12)

    def replies(chat, batch):
        torch.manual_seed(0)
        return [
            [reply.ids for reply in own] for own in chat.candidates(batch, decode, 1 + (kind == "sample"))
        ]

    expected = replies(knn_chat(backbone, data, tmp_path / "cpu", index, adaptive), batch)
    assert len({len(own[0]) for own in expected}) > 1, "some rows should leave before others"
    chat, reads = knn_chat(backbone, data, tmp_path / "device", index, adaptive), []
    backbone.decoder.register_forward_pre_hook(lambda *_: reads.append(device.waits.total()))
    with pretend_device() as device:
        assert replies(chat.to(DEVICE), move_data_to_device(batch, DEVICE)) == expected
    if kind in ("greedy", "beam"):
        assert set(np.diff(reads)[1:]) == {1 + (index == "Flat")}  # faiss takes its queries on the host


def test_a_reply_is_explained_on_the_device(half_trained, tmp_path):
    backbone, data = copy.deepcopy(half_trained[0]), half_trained[1]
    chat = knn_chat(backbone, data, tmp_path, "exact")
    with pretend_device(), torch.no_grad():
        batch = move_data_to_device(data.encoded("test").batch(np.arange(1)), DEVICE)
        tokens = explain(chat.to(DEVICE), batch, data.corpus.splits["train"], data.settings.tasks)
    assert tokens and all(0 < token.mixed <= 1 for token in tokens)


def test_a_greedy_token_of_twelve_layers_takes_few_operators_in_bfloat16():
    """As Lightning runs a test step. The CPU stands in, since autocast needs a real kind of device."""
    backbone, data = small_setup(small_model_settings(layers=12))
    batch, reads = data.encoded("test").batch(np.arange(2)), []
    backbone.eval().decoder.register_forward_pre_hook(lambda *_: reads.append(counts.operators.copy()))
    with torch.inference_mode(), torch.autocast("cpu", cache_enabled=False), Pretence() as counts:
        backbone.candidates(batch, DecodeSettings(min_tokens=3, max_tokens=3), 1)
    assert (reads[2] - reads[1]).total() <= 320, reads[2] - reads[1]


def test_beams_share_one_copy_of_their_contexts_keys(half_trained):
    backbone, data = half_trained
    direction = data.encoded("test").batch(np.arange(3)).forward
    steps = backbone.start(direction, "final")
    steps.read(direction.prefix)
    steps.select_beams(torch.arange(3)[:, None].expand(3, 5), same_sources=False)
    logits, _ = steps.read(torch.full((15, 1), 7))
    assert len(logits) == 15 and len(steps.cache.cross_attention_cache.layers[0].keys) == 3
