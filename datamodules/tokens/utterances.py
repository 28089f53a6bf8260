"""The texts of a list of dialogues, numbered in order and tokenized into one array for each language."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from datamodules.dialogue import Dialogue
from datamodules.tokens.tokenizer import DialogueTokenizer, clipped

# With larger chunks, the temporary lists would live long enough to trigger full garbage collections, each of
# which walks the whole corpus.
_UTTERANCES_PER_CALL = 2_000


class Utterances(NamedTuple):
    """One language's utterances, concatenated. Each is truncated to the limit and ends with EOS."""

    tokens: np.ndarray
    starts: np.ndarray  # each utterance's offset in `tokens`, and then the total length
    displaced: dict[int, int]  # for each truncated utterance, the token that its EOS replaced

    @classmethod
    def encode(
        cls, dialogues: Sequence[Dialogue], language: str, tokenizer: DialogueTokenizer, limit: int
    ) -> "Utterances":
        texts, done, displaced = all_texts(dialogues, language), 0, dict[int, int]()
        tokens, lengths = [np.empty(0, np.int32)], [np.zeros(1, np.int64)]
        while chunk := list(islice(texts, _UTTERANCES_PER_CALL)):
            distinct = list(dict.fromkeys(chunk))
            encoded = dict(
                zip(distinct, tokenizer.encode([clipped(text, limit) for text in distinct]), strict=True)
            )
            if lost := {text: ids[limit - 1] for text, ids in encoded.items() if len(ids) >= limit}:
                displaced |= {number: lost[text] for number, text in enumerate(chunk, done) if text in lost}
            for ids in encoded.values():
                ids[limit - 1 :] = [tokenizer.layout.eos]
            with_eos = [encoded[text] for text in chunk]
            tokens.append(np.fromiter(chain.from_iterable(with_eos), np.int32))
            lengths.append(np.fromiter(map(len, with_eos), np.int64))
            done += len(chunk)
        return cls(np.concatenate(tokens), np.concatenate(lengths).cumsum(), displaced)

    def span(self, first: int, end: int) -> np.ndarray:
        return self.tokens[self.starts[first] : self.starts[end]]

    def target(self, number: int, always_eos: bool) -> np.ndarray:
        """Return an utterance as a target. If truncated, omit the EOS, which would teach early stops."""
        tokens = self.span(number, number + 1)
        if number not in self.displaced or always_eos:
            return tokens
        return np.append(tokens[:-1], self.displaced[number])


def all_texts(dialogues: Sequence[Dialogue], language: str) -> Iterator[str]:
    """Return every text in this language. A dialogue that lacks the language gives empty placeholders."""
    return chain.from_iterable(
        dialogue.texts(language)
        if language in dialogue.utterances
        else ("",) * (dialogue.grounded + len(dialogue))
        for dialogue in dialogues
    )


def text_bounds(dialogues: Sequence[Dialogue]) -> np.ndarray:
    """Return the index in `all_texts` at which each dialogue starts, and then the total number of texts."""
    return np.cumsum([0, *(dialogue.grounded + len(dialogue) for dialogue in dialogues)], dtype=np.int32)
