"""ProphetChat's training in two phases: first the two generators and the selector, and then the gate.

The forward generator predicts the response from the context. The backward generator predicts it from the
future, which is the utterance after the response. The selector scores candidate utterances, and the gate
mixes the two generators' distributions. A "talk" is one dialogue as token ids, a `TokenizedDialogue`.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, nll_loss

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData
from datamodules.settings import DataSettings, Views
from datamodules.tokens.utterances import Utterances
from lightning_modules.backbones.backbone import Shape
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.inference.generator import Generator
from lightning_modules.methods.prophetchat.generator import Prophet, ProphetOptions
from lightning_modules.methods.prophetchat.talks import TokenizedDialogue, tokenized_dialogues
from lightning_modules.phases import Phase
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from retort_core.errors import UserError


class ProphetChat(Seq2Seq):
    backbone: EncoderDecoder
    needs_encoder = True
    views = Views(future=True)
    memory_factor = 4

    @classmethod
    def check_settings(cls, shape: Shape, data: DataSettings, options: ProphetOptions) -> None:
        shape.require_room(data, cls.views)
        longest = data.limits().source + options.imagined_tokens + 1
        shape.require_positions("data.source_tokens plus model.imagined_tokens plus EOS", longest)
        if any(task.context != task.response for task in data.parsed_tasks):
            raise UserError(
                "ProphetChat does not support cross-lingual tasks, because it reads its own reply as part "
                "of the context. Set data.tasks to monolingual tasks, such as en-en."
            )

    def __init__(self, backbone: EncoderDecoder, optim: OptimSettings, options: ProphetOptions) -> None:
        super().__init__(backbone, optim)
        self.prophet = Prophet(backbone, options)
        self.training_text: dict[int, Utterances] = {}  # by language tag

    def before_fit(self, data: DialogueData) -> None:
        tags = self.backbone.layout.language_tags
        self.training_text = {tags[name]: text for name, text in data.encoded("train").text.items()}

    def configure_generator(self) -> Generator:
        return self.prophet

    def configure_phases(self) -> list[Phase]:
        prophet, steps = self.prophet, self.prophet.options.gate_steps
        # The gate has its own learning rate and a capped warm-up, because its phase is short. With a large
        # model's schedule, it would barely learn.
        warmup = self.optim.warmup_steps
        gate_optim = {"lr": prophet.options.gate_lr, "warmup_steps": warmup and min(warmup, steps)}
        return [
            Phase("parts", [prophet.from_past, prophet.from_future, prophet.selector]),
            Phase("gate", [prophet.gate], steps, gate_optim),
        ]

    def loss_terms(self, batch: Batch) -> dict[str, Tensor]:
        prophet, forward, gold = self.prophet, batch.forward, batch.forward.target.tokens
        if self.training_phase == "gate":
            # Train on sampled futures, as at test time. The corpus's true futures would teach the gate to
            # trust the backward generator too much.
            forward.source.seeds = self.example_seeds(batch)
            return {
                "gate": forward.mean(nll_loss(prophet.log_probabilities(forward), gold, reduction="none"))
            }
        assert batch.future is not None
        futures = [
            talk._replace(utterances=talk.utterances[:1])
            for talk in tokenized_dialogues(batch.future, forward.prefix)
        ]
        backward = replace(forward, source=prophet.direction(futures).source)
        logits = prophet.from_future.logits(prophet.from_future.target_states(backward))
        talks, responses = tokenized_dialogues(forward.source, forward.prefix), forward.target.rows()
        choices = [
            [response, self.other_utterance(talk, row)]
            for talk, response, row in zip(talks, responses, batch.rows.tolist(), strict=True)
        ]
        positive, negative = prophet.selector(talks, choices).T
        return super().loss_terms(batch) | {
            "backward": forward.mean(self.token_losses(logits.log_softmax(dim=1), gold)),
            "selector": -forward.mean(torch.stack([logsigmoid(positive), logsigmoid(-negative)])),
        }

    def other_utterance(self, talk: TokenizedDialogue, row: int) -> list[int]:
        """Draw a negative example for the selector: a random training utterance in the talk's language.

        The draw depends on the example and the epoch, and not on the batch.
        """
        text = self.training_text[talk.tail[-1]]  # the tail ends with the language tag
        epoch = self.current_epoch if self.training else 0
        number = int(np.random.default_rng([self.spec.seed, epoch, row]).integers(len(text.starts) - 1))
        return text.span(number, number + 1).tolist()
