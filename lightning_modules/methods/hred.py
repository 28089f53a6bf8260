"""HRED (Serban et al., 2016): GRUs for an utterance encoder, a context encoder and a decoder."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from datamodules.batch import Direction, Padded
from lightning_modules.backbones.backbone import Backbone
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.inference.decoding import Steps
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training.memory import TokenBytes
from retort_core.devices import at_true, autocast_dtype, put_at_true
from retort_core.errors import require


@dataclass
class HredOptions:
    """HRED's layer sizes.

    A null size scales with `model.width`, and matches the authors' code at width 512.
    """

    embedding_size: int | None = None
    utterance_size: int | None = None
    context_size: int | None = None
    decoder_size: int | None = None

    def __post_init__(self) -> None:
        for key in (field.name for field in fields(self) if field.name.endswith(("_size", "_steps"))):
            value = getattr(self, key)
            require(value is None or value > 0, f"model.{key}", value, "at least 1")


class UtteranceVectors(NamedTuple):
    """One vector per utterance. An extra first vector encodes the row's language tag and label tokens."""

    vectors: Tensor  # (rows, utterances, size)
    counts: Tensor  # (rows,): the number of vectors in each row


def run_gru(gru: nn.GRU, inputs: Tensor | PackedSequence, state: Tensor | None = None) -> tuple[Any, Tensor]:
    """Run a GRU. Under bfloat16 autocast, cast explicitly, since a GPU would still run it in float16."""
    device = gru.get_parameter("weight_ih_l0").device
    if (dtype := autocast_dtype(device)) != torch.bfloat16:
        return gru(inputs, state)
    weights = {name: weight.to(dtype) for name, weight in gru.named_parameters()}
    with torch.autocast(device.type, enabled=False):
        return functional_call(gru, weights, (inputs.to(dtype), None if state is None else state.to(dtype)))


def last_state(gru: nn.GRU, utterances: UtteranceVectors) -> Tensor:
    """Return the GRU's state (rows, size) after each row's last utterance."""
    states, _ = run_gru(gru, utterances.vectors)
    return states[torch.arange(len(states), device=states.device), utterances.counts - 1]


class HredBackbone(Backbone):
    def __init__(self, transformer: EncoderDecoder, options: HredOptions, code_size: int = 0) -> None:
        """Build the GRUs.

        `transformer` is built from the `model` settings. Only its tokenizer, width and dropout are used.
        `code_size` is the size of a latent code that the decoder also reads, as in NEXUS.
        """
        super().__init__(transformer.tokenizer)
        embedding = options.embedding_size or max(1, transformer.width // 2)
        utterance, decoder = (
            options.utterance_size or transformer.width,
            options.decoder_size or transformer.width,
        )
        context = options.context_size or transformer.width * 1000 // 512
        self.embedding = nn.Embedding(len(transformer.tokenizer), embedding)
        self.dropout = nn.Dropout(transformer.dropout)
        self.utterance_reader = nn.GRU(embedding, utterance, batch_first=True)
        self.context_reader = nn.GRU(utterance, context, batch_first=True)
        self.first_state = nn.Linear(context + code_size, decoder)
        self.decoder = nn.GRU(embedding + context + code_size, decoder, batch_first=True)
        self.output = nn.Linear(decoder + embedding + context + code_size, embedding)
        self.head = nn.Linear(embedding, len(transformer.tokenizer))

    def utterances(self, text: Padded) -> UtteranceVectors:
        """Encode each utterance separately with the utterance GRU."""
        assert text.turns is not None
        utterance_index = text.turns + 1  # 0 for the language tag and label tokens
        utterance_range = torch.arange(int(utterance_index.max()) + 1).to(utterance_index)
        # (rows, length, utterances): true where a token belongs to an utterance.
        in_utterance = (utterance_index[:, :, None] == utterance_range) & text.mask[..., None]
        lengths = in_utterance.sum(dim=1)
        cpu_lengths = lengths.flatten().cpu()
        cpu_lengths, exists = cpu_lengths[cpu_lengths > 0], lengths > 0
        # Give each utterance its own row, with its tokens at the front.
        outside = at_true(~in_utterance.transpose(1, 2), exists, len(cpu_lengths))
        order = outside.to(torch.uint8).argsort(dim=1, stable=True)[:, : int(cpu_lengths.max())]
        repeated = text.ids[:, None].expand(-1, in_utterance.shape[2], -1)
        ids = at_true(repeated, exists, len(cpu_lengths)).gather(1, order)
        embedded = self.dropout(self.embedding(ids))
        packed = pack_padded_sequence(embedded, cpu_lengths, batch_first=True, enforce_sorted=False)
        _, (vectors,) = run_gru(self.utterance_reader, packed)
        blank = vectors.new_zeros(*exists.shape, vectors.shape[1])
        return UtteranceVectors(put_at_true(blank, exists, vectors), utterance_index.amax(dim=1) + 1)

    def context(self, source: Padded) -> Tensor:
        """Return the context state (rows, size), which is all that the decoder sees of the context."""
        return last_state(self.context_reader, self.utterances(source))

    def decode(self, ids: Tensor, context: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the decoder's output after each of `ids`, and the GRU's state after the last id."""
        repeated = context[:, None].expand(-1, ids.shape[1], -1)
        inputs = torch.cat([self.dropout(self.embedding(ids)), repeated], dim=2)
        first = self.first_state(context).tanh()[None] if state is None else state
        states, last = run_gru(self.decoder, inputs, first.to(inputs.dtype))
        return self.output(torch.cat([self.dropout(states), inputs], dim=2)), last

    def teacher_forced(self, direction: Direction, context: Tensor) -> Tensor:
        """Return the decoder's outputs (target tokens, size) under teacher forcing."""
        outputs, _ = self.decode(torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1), context)
        return direction.target.real(outputs[:, direction.prefix.shape[1] - 1 :])

    def target_states(self, direction: Direction) -> Tensor:
        return self.teacher_forced(direction, self.context(direction.source))

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states).float()

    def start(self, direction: Direction, key_layer: str) -> Steps:
        return GruSteps(self, self.context(direction.source))

    def token_embeddings(self) -> Tensor:
        return self.embedding.weight

    def token_bytes(self) -> TokenBytes:
        return TokenBytes.of_transformer(self.context_reader.hidden_size, 2, self.head.out_features)


class GruSteps:
    """Incremental decoding, which keeps the GRU's state between tokens."""

    def __init__(self, backbone: HredBackbone, context: Tensor) -> None:
        self.backbone, self.context = backbone, context
        self.state: Tensor | None = None

    def advance(self, ids: Tensor) -> Tensor:
        """Read `ids`, and return the decoder's output after the last id."""
        outputs, self.state = self.backbone.decode(ids, self.context, self.state)
        return outputs[:, -1]

    def read(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        output = self.advance(ids)
        return self.backbone.logits(output), output

    def select(self, rows: Tensor, same_sources: bool) -> None:
        assert self.state is not None
        self.state, self.context = self.state[:, rows], self.context[rows]


class Hred(Seq2Seq):
    backbone: HredBackbone
    takes_pretrained = False

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings, options: HredOptions) -> None:
        super().__init__(HredBackbone(backbone, options), optim)
