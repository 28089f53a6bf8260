"""The memory of a training pass on a GPU, counted with fake tensors, which have shapes but no values."""

import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import MBartConfig, Qwen2Config

from datamodules.batch import Batch, Direction, Padded, SharedPrefixInput
from datamodules.batching import cut_points
from lightning_modules.backbones.causal import Causal
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.backbones.rebuilding import as_backbone, weightless_model
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training import memory

GPU = torch.device("cuda")


def mbart(layers=12):
    return MBartConfig(
        vocab_size=250_027, encoder_layers=layers, decoder_layers=layers, scale_embedding=True, dropout=0.3
    )


def qwen(layers=24):
    """Return the config of Qwen2.5-0.5B."""
    return Qwen2Config(
        vocab_size=151_936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=layers,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )


class Peak(TorchDispatchMode):
    """The most bytes that were in use at once, of those that were allocated under it."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.most = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in (own.untyped_storage() for own in tree_leaves(result) if torch.is_tensor(own)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage))
        self.most = max(self.most, self.now)
        return result

    def freed(self, key):
        self.now -= self.sizes.pop(key)


@contextmanager
def as_on_a_gpu():
    """Compute in mixed precision, and without the shortcuts that only a CPU takes."""
    with (
        patch.object(EncoderDecoder, "_can_skip_positions", lambda *_: False),
        torch.autocast("cpu", cache_enabled=False),
    ):
        yield


def filled(rows, length):
    padded = Padded(torch.ones(rows, length, dtype=torch.long), torch.ones(rows, length, dtype=torch.bool))
    padded._count = rows * length
    return padded


class SimulatedTraining(ExitStack):
    """A model on a device of `gigabytes` under DDP, with its gradients and Adam's two moments."""

    def __init__(self, make_config, gigabytes):
        super().__init__()
        self.enter_context(patch.object(memory, "least_memory", lambda _: gigabytes * 1e9))
        self.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        self.peak = self.enter_context(Peak())
        model = weightless_model(make_config())
        model.tie_weights()
        backbone = as_backbone(model, SimpleNamespace(layout=None))
        self.method = Seq2Seq(backbone, OptimSettings(label_smoothing=0.2)).train()
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.moments = [torch.zeros_like(weight) for weight in model.parameters() for _ in range(2)]
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)  # the views of DDP's buckets

    def most_rows(self, source, target, chunked=True):
        """Return how many examples with these lengths Retort puts in one pass."""
        costs = memory.training_costs(GPU, self.method.backbone, self.method, chunked=chunked)
        read_together = source + target if isinstance(self.method.backbone, Causal) else source
        lengths = np.tile([read_together, target], (100_000, 1))
        return cut_points(costs.weighed(lengths), costs.most_tokens)[0]

    def peak_bytes(self, rows, source, target, chunked=True):
        """Return the most memory that is in use during the forward and backward pass of such examples."""
        forward = Direction(filled(rows, source), None, filled(rows, 1).ids, filled(rows, target), 1.0)
        forward.packed = SharedPrefixInput(filled(rows, source + target).ids, torch.arange(rows * target))
        backbone, self.peak.most = self.method.backbone, 0
        with as_on_a_gpu():
            if chunked:
                loss = self.method.loss_terms(Batch(np.arange(rows), "en", forward))["main"]
            else:
                log_probabilities = backbone.logits(backbone.target_states(forward)).log_softmax(dim=1)
                loss = self.method.token_losses(log_probabilities, forward.target.tokens).sum()
                del log_probabilities
        loss.backward()
        return self.peak.most
