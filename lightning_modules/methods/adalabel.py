"""AdaLabel (Wang et al., 2021): soft labels from a teacher that sees both earlier and later tokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch, Direction
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.methods.soft_labels import soft_labels
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings


def sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    """Return sinusoidal position embeddings (length, width)."""
    frequencies = 10_000 ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(length, device=device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]


class Teacher(nn.Module):
    """AdaLabel's auxiliary decoder, which predicts each response token from the context and all other tokens.

    It has a single layer, whose queries contain only positions. With a second layer, the token to predict
    would leak through the states of the other positions.
    """

    def __init__(self, backbone: EncoderDecoder) -> None:
        super().__init__()
        width = backbone.width
        self.response_attention, self.context_attention = (
            nn.MultiheadAttention(width, backbone.heads, batch_first=True) for _ in range(2)
        )
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.dropout = nn.Dropout(backbone.dropout)
        self.head = nn.Linear(width, backbone.vocabulary_size)

    def forward(self, backbone: EncoderDecoder, direction: Direction, memory: Tensor) -> Tensor:
        """Return the teacher's states (rows, target length, width)."""
        target = direction.target
        rows, length = target.ids.shape
        # Prepend the prefix's last token, so that a response that is only EOS has a token to attend to.
        ids = torch.cat([direction.prefix[:, -1:], target.ids], dim=1)
        not_padding = torch.cat([torch.ones_like(target.mask[:, :1]), target.mask], dim=1)
        positions = sinusoids(length + 1, backbone.width, ids.device)
        embedded = self.norms[0](backbone.embed(ids)) + positions
        is_target = torch.eye(length + 1, dtype=torch.bool, device=ids.device)[1:]
        states = positions[1:].expand(rows, -1, -1)
        attended, _ = self.response_attention(
            states, embedded, embedded, key_padding_mask=~not_padding, attn_mask=is_target, need_weights=False
        )
        states = self.norms[1](states + self.dropout(attended))
        attended, _ = self.context_attention(
            states, memory, memory, key_padding_mask=~direction.source.mask, need_weights=False
        )
        states = self.norms[2](states + self.dropout(attended))
        return self.norms[3](states + self.dropout(self.feed_forward(states)))


class AdaLabel(Seq2Seq):
    """Trains the model on soft labels from a `Teacher`, which is trained jointly on the gold tokens."""

    backbone: EncoderDecoder
    needs_encoder = True
    memory_factor = 2

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings) -> None:
        super().__init__(backbone, optim)
        self.teacher = Teacher(backbone)

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        backbone, forward = self.backbone, batch.forward
        unpad, gold = forward.target.real, forward.target.tokens
        memory = backbone.encode(forward.source)
        log_probs = backbone.logits(unpad(backbone.teacher_forced(forward, memory))).log_softmax(dim=1)
        teacher_logits = self.teacher.head(unpad(self.teacher(backbone, forward, memory))).float()
        labels = soft_labels(teacher_logits, log_probs, gold, backbone.layout.pad)
        self.observe("epsilon", forward.mean(labels.epsilon))
        return {
            "main": forward.mean(labels.cross_entropy(log_probs)),
            "teacher": forward.mean(cross_entropy(teacher_logits, gold, reduction="none")),
        }
