"""A researcher's methods, reranker, metric and reader, from outside the package."""

from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import weight_norm

from datamodules.dialogue import Corpus
from datamodules.settings import Views
from evaluation.metric import Metric
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.inference.generator import Generator, Hypothesis
from lightning_modules.inference.reranker import Reranker
from lightning_modules.phases import Phase
from lightning_modules.seq2seq import Seq2Seq


def method(name):
    return f"model._target_={__name__}.{name}"


class AddedLayer(Seq2Seq):
    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        encoder = backbone.model.get_encoder()
        encoder.layer_norm = nn.Sequential(encoder.layer_norm, nn.Linear(backbone.width, backbone.width))


class Parametrised(Seq2Seq):
    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        weight_norm(backbone.model.get_decoder().layers[0].fc1)


class Compiled(Seq2Seq):
    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        backbone.model = torch.compile(backbone.model, backend="eager")


class Hooked(Seq2Seq):
    """The backbone keeps its stock weights, and the layer that changes it lies outside."""

    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        self.adapter = nn.Linear(backbone.width, backbone.width)
        backbone.model.get_decoder().layer_norm.register_forward_hook(lambda _, __, out: self.adapter(out))


class Leaning(Seq2Seq):
    """Leans toward the first training response, which it finds before fit."""

    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        self.make_bias(torch.zeros(backbone.width))
        backbone.model.get_decoder().layer_norm.register_forward_hook(lambda _, __, out: out + self.bias)

    def make_bias(self, zeros):
        self.register_buffer("bias", zeros)

    def before_fit(self, data):
        (ids,) = data.tokenizer.encode([data.examples["train"].response(0)])
        self.bias += 5 * self.backbone.embed(torch.tensor(ids)).mean(dim=0).detach()


class Forgetful(Leaning):
    def make_bias(self, zeros):
        self.bias = zeros


class Late(Seq2Seq):
    def before_fit(self, data):
        self.backbone.model.get_decoder().layer_norm = nn.Linear(self.backbone.width, self.backbone.width)


class GruSteps:
    def __init__(self, backbone, state):
        self.backbone, self.state = backbone, state

    def read(self, ids):
        states, self.state = self.backbone.writer(self.backbone.table(ids), self.state)
        return self.backbone.logits(states[:, -1]), states[:, -1]

    def select(self, rows, same_sources):
        self.state = self.state[:, rows]


class GruBackbone(Backbone):
    def __init__(self, tokenizer, width):
        super().__init__(tokenizer)
        self.table, self.head = nn.Embedding(len(tokenizer), width), nn.Linear(width, len(tokenizer))
        self.reader, self.writer = (nn.GRU(width, width, batch_first=True) for _ in range(2))

    def context(self, source):
        states, _ = self.reader(self.table(source.ids))
        return states[torch.arange(len(states)), source.lengths - 1][None]

    def target_states(self, direction):
        ids = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
        states, _ = self.writer(self.table(ids), self.context(direction.source))
        return states[:, direction.prefix.shape[1] - 1 :][direction.target.mask]

    def logits(self, states):
        return self.head(states).float()

    def start(self, direction, key_layer):
        return GruSteps(self, self.context(direction.source))


class Gru(Seq2Seq):
    def __init__(self, backbone, optim):
        super().__init__(GruBackbone(backbone.tokenizer, backbone.width), optim)


class Twice(Generator):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def candidates(self, batch, decode, n):
        found = self.backbone.candidates(batch, replace(decode, min_tokens=2, max_tokens=2), n)
        return [[Hypothesis(ids * 2, probability) for ids, probability in own] for own in found]

    def score(self, batch):
        return self.backbone.score(batch)


class Stammering(Seq2Seq):
    def configure_generator(self):
        return Twice(self.backbone)


class Grouped(Seq2Seq):
    def configure_groups(self):
        layers = self.backbone.model.get_encoder().layers
        return [{"name": "encoder", "params": layers.parameters(), "lr": self.optim.lr / 10}]


class Phased(Seq2Seq):
    """First a teacher guesses the response's first token from what follows it. Then the backbone learns."""

    views = Views(future=True)

    def __init__(self, backbone, optim):
        super().__init__(backbone, optim)
        self.teacher = nn.Sequential(
            nn.EmbeddingBag(backbone.vocabulary_size, 8, padding_idx=backbone.layout.pad),
            nn.Linear(8, backbone.vocabulary_size),
        )

    def configure_phases(self):
        return [Phase("teacher", [self.teacher], max_steps=3), Phase("student", [self.backbone])]

    def loss_terms(self, batch):
        losses = cross_entropy(
            self.teacher(batch.future.ids), batch.forward.target.ids[:, 0], reduction="none"
        )
        guess = {"guess": batch.forward.mean(losses)}
        return guess if self.training_phase == "teacher" else guess | super().loss_terms(batch)


@dataclass
class Gate:
    heads: int = 4
    scale: float = 1.0


@dataclass
class NestedOptions:
    gate: Gate = field(default_factory=Gate)
    pattern: str = "1:1"
    sizes: list[int] = field(default_factory=lambda: [1, 2])
    omitted: bool = False


class Nested(Seq2Seq):
    def __init__(self, backbone, optim, options: NestedOptions):
        super().__init__(backbone, optim)
        self.options = options


class UsualLength(Reranker):
    """Prefers the length that the validation references have on average, which it finds by a gradient."""

    tune_examples = 6

    def tune(self, trials):
        length = torch.zeros((), requires_grad=True)
        ((self.load(trials) - length) ** 2 / 2).mean().backward()
        return {"length": -float(length.grad), "candidates": [len(own.candidates) for own in trials]}

    def load(self, trials):
        return torch.tensor([float(len(trial.reference)) for trial in trials])

    def scores(self, context, candidates):
        return [-abs(len(candidate.text) - self.tuned["length"]) for candidate in candidates]


class LengthRatio(Metric):
    higher_is_better = False

    def counts(self, replies):
        return [(len(reply.prediction), len(reply.reference)) for reply in replies]

    def score(self, totals):
        return (totals[..., 0] / totals[..., 1]) ** 0.5


@dataclass
class CountingOptions:
    references: int = 1


def read_counting(request, options: CountingOptions):
    return Corpus({"train": [], "valid": [], "test": []}, [f"{options.references:d} references"])
