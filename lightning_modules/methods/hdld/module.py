"""HDLD's two-stage optimisation, with the ablations of the paper's Table 3 as options.

Equations, figures and symbols are those of the paper (Lv et al., 2023). A dialogue is divided just before the
response. The past is the part before that point, and the future is the rest.

Inter-duality pairs a forward model with a backward model. Intra-duality pairs each model's decoder with a
dual-view decoder, which reads the target from right to left. The knowledge K is a teacher's distribution over
each target token, computed from both decoders.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from datamodules.batch import Batch, Direction
from datamodules.settings import DataSettings, Views
from lightning_modules.backbones.backbone import Shape, StockBackbone
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.methods.hdld.networks import Distillation, DualViewDecoder
from lightning_modules.methods.soft_labels import SoftLabels, soft_labels
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from retort_core.devices import at_true, put_at_true
from retort_core.errors import UserError, require


@dataclass
class HdldOptions:
    inter: bool = True  # inter-duality: the backward model and stage two
    intra: bool = True  # intra-duality: the dual-view decoders and the knowledge K
    cross: bool = True  # cross-hierarchy distillation: K's attention query is the encoded dialogue, E_D
    dual_layers: int | None = None  # the depth of each dual-view decoder; null means the main decoder's depth
    length_ratio: float | None = None  # the ratio of past to future utterances in training (Figure 5)

    def __post_init__(self) -> None:
        if self.cross and not (self.inter and self.intra):
            raise UserError(
                "model.cross=true needs both model.inter=true and model.intra=true. Enable both, or set "
                "model.cross=false."
            )
        for key in ("dual_layers", "length_ratio"):
            value = getattr(self, key)
            require(value is None or value > 0, f"model.{key}", value, "above 0")

    @property
    def views(self) -> Views:
        """The extra inputs that the training batches need with these options."""
        return Views(backward=self.inter, dialogue=self.cross, length_ratio=self.length_ratio)


class StageOne(NamedTuple):
    """The results of stage one in one direction."""

    terms: dict[str, Tensor]
    states: Tensor  # the main decoder's states e', (target tokens, width)
    labels: SoftLabels | None  # the soft labels from K, or None without intra-duality


def pseudo_context(backbone: EncoderDecoder, direction: Direction, states: Tensor) -> Tensor:
    """Return the embedded pseudo context (rows, source length, width) of Figure 3(b).

    `states` are the opposite direction's decoder states from stage one. They replace the embeddings of the
    utterance that they predict, which is the source's utterance nearest to the target.
    """
    embedded = backbone.embed(direction.source.ids)
    return put_at_true(embedded, direction.nearest, states.to(embedded.dtype))


class Hdld(Seq2Seq):
    """Trains a forward and a backward model jointly. Both stages run in every training step.

    The forward model predicts the response from the past. The backward model predicts the past's last
    utterance from the future. Only the forward model is used at inference.
    """

    backbone: EncoderDecoder
    needs_encoder = True

    @classmethod
    def check_settings(cls, shape: Shape, data: DataSettings, options: HdldOptions) -> None:
        depth = shape.decoder_layers
        requirement = f"at most the main decoder's {depth}"
        require(
            (options.dual_layers or depth) <= depth, "model.dual_layers", options.dual_layers, requirement
        )
        shape.require_room(data, options.views)

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings, options: HdldOptions) -> None:
        super().__init__(backbone, optim)
        self.views = options.views
        self.memory_factor = 8 if options.inter else 3
        # Batches have much padding, because examples cannot be grouped by length in both directions at once.
        backbone.skips_feed_forward_padding = True
        self.backward_backbone = copy.deepcopy(backbone) if options.inter else None
        self.dual_views = nn.ModuleDict()
        self.distillation = None
        if options.intra:
            for name, model in self.backbones().items():
                self.dual_views[f"of_{name}"] = DualViewDecoder(model, options.dual_layers)
            self.distillation = Distillation(
                backbone.width, backbone.heads, backbone.vocabulary_size, reads_dialogue=options.cross
            )

    def backbones(self) -> dict[str, EncoderDecoder]:
        if self.backward_backbone is None:
            return {"forward": self.backbone}
        return {"forward": self.backbone, "backward": self.backward_backbone}

    def configure_companions(self) -> dict[str, StockBackbone]:
        return {} if self.backward_backbone is None else {"backward": self.backward_backbone}

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the terms of Equation 10 for each direction."""
        queries = self.dialogue_states(batch)
        first_stage = {
            name: self.stage_one(name, getattr(batch, name), queries.get(name)) for name in self.backbones()
        }
        terms = {
            f"{name}/{term}": value
            for name, result in first_stage.items()
            for term, value in result.terms.items()
        }
        if self.backward_backbone is not None:
            for name, other in (("forward", "backward"), ("backward", "forward")):
                labels = first_stage[name].labels
                # Stage two's loss is added to the matching term of stage one.
                term = f"{name}/{'main' if labels is None else 'distill'}"
                second_loss = self.stage_two(name, getattr(batch, name), first_stage[other].states, labels)
                terms[term] = terms[term] + second_loss
        return terms

    def dialogue_states(self, batch: Batch) -> dict[str, Tensor]:
        """Return E_D, the encoded dialogue, at each direction's target tokens, (target tokens, width).

        The forward encoder reads the whole dialogue once for both directions.
        """
        if batch.dialogue is None:
            return {}
        masks = {"forward": batch.dialogue.response, "backward": batch.dialogue.last_of_past}
        states = self.backbone.encode_at(batch.dialogue.source, masks["forward"] | masks["backward"])
        return {
            name: at_true(states, mask, getattr(batch, name).target.count) for name, mask in masks.items()
        }

    def stage_one(self, name: str, direction: Direction, dialogue_states: Tensor | None) -> StageOne:
        """Predict from the true context, and compute Equations 5 and 9 and stage one's part of Equation 8."""
        backbone = self.backbones()[name]
        real, gold = direction.target.real, direction.target.tokens
        memory = backbone.encode(direction.source)
        main = backbone.teacher_forced(direction, memory)
        states = real(main)
        log_probabilities = backbone.logits(states).log_softmax(dim=1)
        terms = {"main": direction.mean(self.token_losses(log_probabilities, gold))}
        if self.distillation is None:
            return StageOne(terms, states, None)
        dual = self.dual_views[f"of_{name}"](backbone, direction, memory)
        features = self.distillation.intra_dual_features(main, dual)
        knowledge = self.distillation.knowledge_logits(features, direction.target, dialogue_states)
        labels = soft_labels(knowledge, log_probabilities, gold, backbone.layout.pad)
        terms["dual"] = direction.mean(cross_entropy(backbone.logits(real(dual)), gold, reduction="none"))
        terms["know"] = direction.mean(cross_entropy(knowledge, gold, reduction="none"))
        terms["distill"] = direction.mean(labels.divergence(log_probabilities))
        self.observe(f"{name}/know_accuracy", direction.mean((knowledge.max(dim=1).indices == gold).float()))
        self.observe(f"{name}/epsilon", direction.mean(labels.epsilon))
        return StageOne(terms, states, labels)

    def stage_two(
        self, name: str, direction: Direction, other_states: Tensor, labels: SoftLabels | None
    ) -> Tensor:
        """Return the loss of predicting again from the pseudo context.

        This is stage two's part of Equation 8, or of Equation 4 if there are no soft labels.
        """
        backbone = self.backbones()[name]
        memory = backbone.encode(direction.source, pseudo_context(backbone, direction, other_states))
        states = direction.target.real(backbone.teacher_forced(direction, memory))
        log_probabilities = backbone.logits(states).log_softmax(dim=1)
        if labels is None:
            return direction.mean(self.token_losses(log_probabilities, direction.target.tokens))
        return direction.mean(labels.divergence(log_probabilities))
