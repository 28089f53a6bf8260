"""Minimum Bayes risk reranking, which chooses the sample that is most similar to the other samples."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations

from lightning_modules.inference.reranker import Candidate, Reranker
from lightning_modules.settings import DecodeSettings
from retort_core.errors import require
from retort_core.text import UNKNOWN_WORD, word_tokens


@dataclass
class MbrOptions:
    top_k: int = 20  # candidates come from top-k sampling, unless the decode settings already sample

    def __post_init__(self) -> None:
        require(self.top_k > 1, "rerank.top_k", self.top_k, "at least 2")


class Mbr(Reranker):
    """A reranker whose utility is the sum of 1-, 2- and 3-gram F1."""

    def __init__(self, options: MbrOptions) -> None:
        self.top_k = options.top_k

    def decoding(self, decode: DecodeSettings) -> DecodeSettings:
        return decode if decode.samples else replace(decode, beams=1, top_k=self.top_k)

    def scores(self, context: list[str], candidates: list[Candidate]) -> list[float]:
        totals, words = [0.0] * len(candidates), [word_tokens(candidate.text) for candidate in candidates]
        for order in (1, 2, 3):
            grams = [_numbered_grams(tokens, order) for tokens in words]
            for first, second in combinations(range(len(candidates)), 2):
                matches = sum(UNKNOWN_WORD not in gram for gram, _ in grams[first] & grams[second])
                f1 = 2 * matches / max(1, len(grams[first]) + len(grams[second]))
                totals[first] += f1
                totals[second] += f1
        return totals


def _numbered_grams(words: list[str], order: int) -> set[tuple[tuple[str, ...], int]]:
    """Number each occurrence of an n-gram, so that set intersection counts clipped matches."""
    counts = Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
    return {(gram, number) for gram, count in counts.items() for number in range(count)}
