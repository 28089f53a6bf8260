"""The likelihood gain: how much more likely a frozen language model finds a reply when given its context.

The judge is the learned model behind the `coherence` metric. It adds this gain to its network's score.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from evaluation.judge.wording import normalised_text
from evaluation.pretrained import load_pretrained
from retort_core.devices import in_float32
from retort_core.errors import UserError
from retort_core.onednn import fastest_linears, keep_packed_weights

Ids = tuple[int, ...]
Pair = tuple[Ids, Ids]  # the ids of a prompt and of the reply that follows it

# Only the context's last tokens and the reply's first tokens are read, since those say the most about
# coherence. Doubling these limits doubles the time for little improvement.
CONTEXT_TOKENS, REPLY_TOKENS = 20, 12
_CONTEXT_TURNS = 4
# A forward pass takes pairs until it has this many tokens. Its last pair may overshoot, but never beyond 256
# tokens. On a CPU, the weights are cached in a layout that is tuned for that size (see `retort_core.onednn`).
_TOKENS_AT_ONCE = 224
_CAPITAL = re.compile(r"(?:^|(?<=[.?!] ))\w|\bi\b")


def _with_usual_case(text: str) -> str:
    """Normalise the text's case, and add the capitals that a language model expects."""
    return _CAPITAL.sub(lambda letter: letter[0].upper(), normalised_text(text))


@dataclass
class _PrefixTree:
    """Sequences that share their common prefixes in one forward pass. A node is a position in the input."""

    nodes: dict[Ids, int] = field(default_factory=dict)  # the node at which each prefix ends
    paths: dict[Pair, list[int]] = field(default_factory=dict)  # the nodes of each pair's input tokens

    def add(self, pair: Pair) -> None:
        inputs = (*pair[0], *pair[1][:-1])
        self.paths[pair] = [
            self.nodes.setdefault(inputs[: end + 1], len(self.nodes)) for end in range(len(inputs))
        ]

    def mask(self) -> torch.Tensor:
        attends = torch.zeros(len(self.nodes), len(self.nodes), dtype=torch.bool)
        for path in map(torch.tensor, self.paths.values()):
            attends[path[:, None], path] = True
        return torch.where(attends.tril(), 0, torch.finfo(torch.float32).min)[None, None]


def _trees(pairs: Iterable[Pair]) -> Iterator[_PrefixTree]:
    tree = _PrefixTree()
    for pair in sorted(pairs):
        if len(tree.nodes) >= _TOKENS_AT_ONCE:
            yield tree
            tree = _PrefixTree()
        tree.add(pair)
    if tree.paths:
        yield tree


class LikelihoodGain:
    def __init__(self, name: str) -> None:
        self.name = name
        self.model, self.tokenizer = load_pretrained(name, AutoModelForCausalLM)
        keep_packed_weights(self.model)
        self._cache: dict[Pair, Tensor] = {}

    def check(self) -> None:
        """Refuse a model that ignores the attention mask or position ids, since prefix sharing needs both."""
        pairs: list[Pair] = [((5, 6), (7, 8, 9)), ((5, 6), (8, 7)), ((9, 5, 7), (6, 6))]
        try:
            together = self._likelihoods(pairs)
            is_right = all(
                together[pair].allclose(self._likelihoods([pair])[pair], atol=1e-3) for pair in pairs
            )
        except (TypeError, ValueError, RuntimeError):
            is_right = False
        if not is_right:
            raise UserError(
                f"{self.name} cannot be a judge's language model, since it does not support custom "
                "attention masks and positions. Choose a model such as GPT-2 or Llama."
            )

    def __call__(self, contexts: Sequence[Sequence[str]], replies: Sequence[str]) -> list[float]:
        """Return log p(reply | context) minus log p(reply | no context) for each reply, in nats per token."""
        empty_prompt = self._prompt([])
        pairs = [
            (self._prompt(context), self._ids(f" {_with_usual_case(reply)}")[:REPLY_TOKENS])
            for context, reply in zip(contexts, replies, strict=True)
        ]
        wanted = {(prefix, reply) for prompt, reply in pairs if reply for prefix in (prompt, empty_prompt)}
        with in_float32(self.model.device), fastest_linears(self.model, self.model.device):
            self._cache |= self._likelihoods(wanted - self._cache.keys())
        return [self._gain(prompt, empty_prompt, reply) if reply else 0.0 for prompt, reply in pairs]

    def _gain(self, prompt: Ids, empty_prompt: Ids, reply: Ids) -> float:
        gains = self._cache[prompt, reply] - self._cache[empty_prompt, reply]
        # A language model finds a token far more likely once it has occurred in the prompt. Such tokens get
        # no positive gain, or else a reply that copies its context would score best.
        is_copied = torch.tensor([token in prompt for token in reply])
        return float(gains.where(~is_copied, gains.clamp(max=0)).mean())

    def _ids(self, text: str) -> Ids:
        return tuple(
            self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        )

    def _prompt(self, context: Sequence[str]) -> Ids:
        turns = context[-_CONTEXT_TURNS:]
        lines = (
            f"{'BA'[(len(turns) - index) % 2]}: {_with_usual_case(text)}\n"
            for index, text in enumerate(turns)
        )
        return self._ids(f"{''.join(lines)}B:")[-CONTEXT_TOKENS:]

    @torch.no_grad()
    def _likelihoods(self, pairs: Iterable[Pair]) -> dict[Pair, Tensor]:
        likelihoods: dict[Pair, Tensor] = {}
        device = self.model.device
        for tree in _trees(pairs):
            # The node whose logits predict each reply token.
            predictors = [node for (_, reply), path in tree.paths.items() for node in path[-len(reply) :]]
            distinct_nodes, rows = torch.tensor(predictors).unique(return_inverse=True)
            logits = self.model(
                torch.tensor([[tokens[-1] for tokens in tree.nodes]], device=device),
                position_ids=torch.tensor([[len(tokens) - 1 for tokens in tree.nodes]], device=device),
                attention_mask=tree.mask().to(device),
                logits_to_keep=distinct_nodes.to(device),
                use_cache=False,
            ).logits[0]
            targets = [token for _, reply in tree.paths for token in reply]
            log_probabilities = (logits[rows, targets] - logits.logsumexp(dim=1)[rows]).cpu()
            parts = log_probabilities.split([len(reply) for _, reply in tree.paths])
            likelihoods.update(zip(tree.paths, parts, strict=True))
        return likelihoods

    def save(self, folder: Path) -> None:
        """Save the model and its tokenizer. The weights are saved in bfloat16 if that is lossless."""
        weights = {name: weight.detach() for name, weight in self.model.named_parameters()}
        if all(weight.bfloat16().float().equal(weight) for weight in weights.values()):
            weights = {name: weight.bfloat16() for name, weight in weights.items()}
        self.model.save_pretrained(folder, state_dict=weights)
        self.tokenizer.save_pretrained(folder)
