"""The judge, a model that scores a reply's coherence without a reference, and its saved files.

The score comes from a trained network's logit. A judge that has a frozen language model also adds the
likelihood gain, which is how much the context raises the reply's log-likelihood, and penalises repetition.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from evaluation.judge.likelihood import LikelihoodGain
from evaluation.judge.network import Contexts, Network
from evaluation.judge.wording import normalised_text, repetition
from retort_core.errors import UserError
from retort_core.files import (
    cache_folder,
    read_json,
    read_versioned_json,
    remove,
    staging_folder,
    text_hash,
    weights_hash,
    write_json,
)

FORMAT = 3  # the version of a saved judge's folder
RECORD, ENCODER, HEAD, LANGUAGE_MODEL = "judge.json", "encoder", "head.safetensors", "language_model"
# The file with the judge's training dialogues, which are checked for overlap with test dialogues. Judges of
# formats 1 and 2 saved only a hash of those dialogues.
CORPUS = "corpus.jsonl.gz"
_REPLIES_AT_ONCE = 512
_MAX_TURNS = 40
# Changing the next three constants requires a new FORMAT.
_NEUTRAL_GAIN = 0.4  # in nats per token, halfway between the gains of true and of unrelated replies
_GAIN_WEIGHT = 4  # makes the gain vary about as much as the logit does
_REPETITION_WEIGHT = 6


@dataclass
class Judge:
    network: Network
    gain: LikelihoodGain | None
    fingerprint: str | None = None  # a hash of the weights, if the judge was opened from a folder
    # Each text's embedding. It is cached, since the replies of several models are scored on the same
    # contexts.
    _vectors: dict[str, Tensor] = field(default_factory=dict)

    def to(self, device: str) -> "Judge":
        self.network.to(device)
        if self.gain:
            self.gain.model.to(device)
        return self

    def cached_scores(self, contexts: Sequence[Sequence[str]], replies: Sequence[str]) -> list[float]:
        """Return `scores`, from Retort's cache if this saved judge has scored the same list before.

        Every run of a study has the same baselines, which would otherwise take most of the judge's time.
        """
        assert self.fingerprint is not None
        key = text_hash(json.dumps([FORMAT, self.fingerprint, contexts, replies]))
        path = cache_folder() / "judge" / f"{key}.json"
        with suppress(UserError):
            return read_json(path)
        scores = self.scores(contexts, replies)
        with suppress(UserError):  # a read-only cache must not lose the scores
            write_json(path, scores, indent=None)
        return scores

    def scores(self, contexts: Sequence[Sequence[str]], replies: Sequence[str]) -> list[float]:
        """Return each reply's coherence with its context, from 0 to 100."""
        contexts = [context[-_MAX_TURNS:] for context in contexts]
        logits = self._logits(contexts, replies)
        if self.gain:
            gains = torch.tensor(self.gain(contexts, replies)) - _NEUTRAL_GAIN
            repeated = torch.tensor(list(map(repetition, contexts, replies)))
            logits = (logits + _GAIN_WEIGHT * gains - _REPETITION_WEIGHT * repeated) / 2
        probabilities = logits.sigmoid()
        # An empty reply scores 0, since the judge is never trained on one.
        return [
            100 * probability if text.strip() else 0.0
            for text, probability in zip(replies, probabilities.tolist(), strict=True)
        ]

    @torch.no_grad()
    def _logits(self, contexts: Sequence[Sequence[str]], replies: Sequence[str]) -> Tensor:
        logits = []
        texts = dict.fromkeys(text for turns in (*contexts, replies) for text in turns)
        if new := [text for text in texts if text not in self._vectors]:
            self._vectors.update(
                zip(new, self.network.embed(list(map(normalised_text, new))).cpu(), strict=True)
            )
        indices = {text: index for index, text in enumerate(texts)}
        vectors = torch.stack([self._vectors[text] for text in texts]).to(self.network.encoder.device)
        for start in range(0, len(replies), _REPLIES_AT_ONCE):
            rows = slice(start, start + _REPLIES_AT_ONCE)
            padded_contexts = Contexts.of(
                [[indices[text] for text in turns] for turns in contexts[rows]], vectors.device
            )
            reply_vectors = vectors[[indices[text] for text in replies[rows]]]
            logits.append(self.network.logits(vectors, padded_contexts, reply_vectors[:, None])[:, 0])
        return torch.cat(logits).cpu()

    def save(self, folder: Path, record: dict[str, Any]) -> None:
        for part in (ENCODER, LANGUAGE_MODEL):  # an interrupted save may have left these
            remove(folder / part)
        with staging_folder(folder) as staged:
            self.network.encoder.save_pretrained(staged / ENCODER)
            self.network.tokenizer.save_pretrained(staged / ENCODER)
            save_file(self.network.head.state_dict(), staged / HEAD)
            if self.gain:
                self.gain.save(staged / LANGUAGE_MODEL)
        full_record = {"format": FORMAT, "language_model": self.gain and self.gain.name, **record}
        write_json(folder / RECORD, full_record)  # written last, so that this file marks a complete judge

    @classmethod
    def open(cls, folder: Path) -> tuple["Judge", dict[str, Any]]:
        """Return the judge and the contents of its judge.json, with a `fingerprint` of the weights added."""
        if not (folder / RECORD).is_file():
            raise UserError(
                f"{folder} holds no judge: it has no {RECORD}. Train a judge with `retort judge`."
            )
        record, network = read_versioned_json(folder / RECORD, FORMAT), Network(str(folder / ENCODER))
        try:
            network.head.load_state_dict(load_file(folder / HEAD))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(f"{folder / HEAD} is missing or damaged.") from error
        gain = (
            LikelihoodGain(str(folder.absolute() / LANGUAGE_MODEL)) if record.get("language_model") else None
        )
        fingerprint = weights_hash(folder)
        return cls(network.eval(), gain, fingerprint), record | {"fingerprint": fingerprint}
