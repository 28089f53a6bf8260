"""BLEU, F1 and Distinct, from counts that add up over replies, dialogues and processes. Needs no torch."""

import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from hashlib import blake2b
from itertools import chain

import numpy as np
from sacrebleu.metrics import BLEU

from evaluation.protocols import PROTOCOLS, find_protocol, sacrebleu_tokenizer
from retort_core.errors import UserError
from retort_core.text import UNKNOWN_WORD_SPELLINGS, word_tokens

ORDERS = (1, 2, 3, 4)
DISTINCT_ORDERS = (1, 2)

# Each reply gets one row of counts, and these are its columns. MATCHES and CANDIDATES are the reply's
# matching and total n-grams, for n from 1 to 4. A column that ends in _OF_BOTH is the reply's length plus the
# reference's. The SACRE_ columns are counted with sacreBLEU's tokenizer.
REPLIES, TOKENS, BIGRAMS, REFERENCE_TOKENS = 0, 1, 2, 3
MATCHES, CANDIDATES = slice(4, 8), slice(8, 12)
WORD_MATCHES, WORDS_OF_BOTH, CHARACTER_MATCHES, CHARACTERS_OF_BOTH = 12, 13, 14, 15
SACRE_TOKENS, SACRE_REFERENCE_TOKENS = 16, 17
SACRE_MATCHES, SACRE_CANDIDATES = slice(18, 22), slice(22, 26)
COLUMNS = 26
GRAM_TOTALS = {1: TOKENS, 2: BIGRAMS}

_FEW_ITEMS = 40  # up to this many items, `list.count` is faster than building Counters
# Unknown-word tokens are replaced by Unicode noncharacters, which count as one token in every tokenizer and
# as one character in the character F1. Replies and references get different ones, so they never match.
_UNKNOWN_IN_REPLY, _UNKNOWN_IN_REFERENCE = " \ufdd0 ", " \ufdd1 "

References = Sequence[str | Sequence[str]]  # one or several references for each reply


@dataclass(frozen=True)
class ReplyCounts:
    rows: np.ndarray  # (replies, COLUMNS)
    tokens: list[list[str]]  # each prediction's tokens, since Distinct cannot be computed from summed counts


def count_replies(
    predictions: Sequence[str], references: References, language: str, protocol: str = "words"
) -> ReplyCounts:
    if len(predictions) != len(references):
        raise UserError(f"There are {len(predictions)} predictions for {len(references)} references.")
    find_protocol(protocol, language)
    counted = [
        _count_reply(prediction, texts, language, protocol)
        for prediction, texts in zip(predictions, _reference_tuples(references), strict=True)
    ]
    rows = np.array([row for row, _ in counted], dtype=np.int64).reshape(-1, COLUMNS)
    return ReplyCounts(rows, [tokens for _, tokens in counted])


@lru_cache(maxsize=1 << 17)  # cached, because a run scores the same replies several times
def _count_reply(
    prediction: str, references: tuple[str, ...], language: str, protocol: str
) -> tuple[list[int], list[str]]:
    prediction = UNKNOWN_WORD_SPELLINGS.sub(_UNKNOWN_IN_REPLY, prediction)
    references = tuple(UNKNOWN_WORD_SPELLINGS.sub(_UNKNOWN_IN_REFERENCE, text) for text in references)
    tokenize = PROTOCOLS[protocol].tokens
    tokens = tokenize(prediction)
    counts = _token_counts(tokens, list(map(tokenize, references)))
    return counts + _sacrebleu_counts(prediction, references, language), tokens


def reply_words(reply: str) -> list[str]:
    """Tokenise a reply as `count_replies` does by default, without the cost of counting its n-grams."""
    return word_tokens(UNKNOWN_WORD_SPELLINGS.sub(_UNKNOWN_IN_REPLY, reply))


def gram_ids(replies: Iterable[Sequence[str]], order: int) -> np.ndarray:
    """Return a 64-bit hash of each distinct n-gram. The hashes are the same in every process."""
    # Python salts the hash of a string in each process, but not that of a tuple of integers.
    ids = {hash(gram) for tokens in replies for gram in _grams(list(map(_token_id, tokens)), order)}
    return np.fromiter(ids, dtype=np.int64, count=len(ids))


def bleu(totals: np.ndarray, order: int, smoothing: int = 1) -> np.ndarray:
    """Compute BLEU from summed counts of shape (..., COLUMNS). The F1s and `mean_length` take these too.

    `smoothing` is the method's number in Chen and Cherry (2014), either 1 or 3.
    """
    matches, candidates = totals[..., MATCHES][..., :order], totals[..., CANDIDATES][..., :order]
    smoothed_matches = 0.1 if smoothing == 1 else 0.5 ** np.cumsum(matches == 0, axis=-1)
    precisions = np.where(matches > 0, matches, smoothed_matches) / np.maximum(candidates, 1)
    brevity = np.exp(np.minimum(0, 1 - totals[..., REFERENCE_TOKENS] / np.maximum(totals[..., TOKENS], 1)))
    return np.where(matches[..., 0] > 0, 100 * brevity, 0) * np.exp(np.log(precisions).sum(axis=-1) / order)


def character_f1(totals: np.ndarray) -> np.ndarray:
    return percent(2 * totals[..., CHARACTER_MATCHES], totals[..., CHARACTERS_OF_BOTH])


def word_f1(totals: np.ndarray) -> np.ndarray:
    return percent(2 * totals[..., WORD_MATCHES], totals[..., WORDS_OF_BOTH])


def mean_length(totals: np.ndarray) -> np.ndarray:
    return totals[..., TOKENS] / np.maximum(totals[..., REPLIES], 1)


def sacrebleu(totals: np.ndarray) -> np.ndarray:
    """Compute sacreBLEU for one corpus. Unlike the other formulas, it takes only the shape (COLUMNS,)."""
    counts = totals.astype(np.int64)
    result = BLEU.compute_bleu(
        correct=counts[SACRE_MATCHES].tolist(),
        total=counts[SACRE_CANDIDATES].tolist(),
        sys_len=int(counts[SACRE_TOKENS]),
        ref_len=int(counts[SACRE_REFERENCE_TOKENS]),
        smooth_method="exp",
    )
    return np.minimum(result.score, 100.0)  # sacreBLEU gives a perfect match 100.00000000000004


def corpus_scores(totals: np.ndarray, distinct_grams: Sequence[int], smoothing: int) -> dict[str, float]:
    """Return every score of a corpus, from its summed counts and its numbers of distinct 1- and 2-grams."""
    scores = {
        **{f"bleu{order}": bleu(totals, order, smoothing) for order in ORDERS},
        **{
            f"dist{order}": percent(count, totals[GRAM_TOTALS[order]])
            for order, count in zip(DISTINCT_ORDERS, distinct_grams, strict=True)
        },
        "f1_char": character_f1(totals),
        "f1_word": word_f1(totals),
        "sacrebleu": sacrebleu(totals),
        "length": mean_length(totals),
    }
    return {"n": int(totals[REPLIES])} | {name: float(score) for name, score in scores.items()}


def score_replies(
    predictions: Sequence[str], references: References, language: str, protocol: str = "words"
) -> dict[str, float]:
    """Score replies against their references, as one corpus.

    Args:
        predictions: The replies. Empty replies are scored too.
        references: For each reply, a text or a list of texts.
        language: The replies' language, such as "en" or "zh", which chooses sacreBLEU's tokenizer.
        protocol: "words", or "released" to split tokens at spaces, as XDailyDialog's script does.

    Returns:
        `bleu1` to `bleu4`, `dist1`, `dist2`, `f1_char`, `f1_word` and `sacrebleu`, each from 0 to 100, with
        the replies' mean `length` in tokens and their number `n`.

    Raises:
        UserError: If the two lists differ in length, or the protocol does not suit the language.
    """
    counts = count_replies(predictions, references, language, protocol)
    distinct_grams = [len(gram_ids(counts.tokens, order)) for order in DISTINCT_ORDERS]
    return corpus_scores(counts.rows.sum(0), distinct_grams, find_protocol(protocol, language).smoothing)


def describe_replies(replies: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return the reference-free scores of tokenised replies: `n`, Distinct and `length`."""
    scores: dict[str, float] = {"n": len(replies)}
    for order in DISTINCT_ORDERS:
        grams = [gram for tokens in replies for gram in _grams(tokens, order)]
        scores[f"dist{order}"] = float(percent(len(set(grams)), len(grams)))
    scores["length"] = sum(map(len, replies)) / max(len(replies), 1)
    return scores


def count_with_unknown_words(replies: Iterable[str]) -> int:
    """Count the replies that contain an unknown-word token."""
    return sum(bool(UNKNOWN_WORD_SPELLINGS.search(reply)) for reply in replies)


def unknown_words_note(counts: str) -> str:
    """Explain how unknown-word tokens were scored. `counts` is text such as "3 of 200"."""
    return (
        f"Replies that contain an unknown-word token, such as <unk>: {counts}. "
        "Each such token counts as one word that matches nothing."
    )


def percent(part: np.ndarray | int, whole: np.ndarray | int) -> np.ndarray:
    """Return `part` as a percentage of `whole`. Both are counts, and 0 out of 0 gives 0."""
    return 100 * np.asarray(part) / np.maximum(whole, 1)


@lru_cache(maxsize=1 << 16)
def _token_id(token: str) -> int:
    return int.from_bytes(blake2b(token.encode(errors="surrogatepass"), digest_size=7).digest())


def _grams(tokens: Sequence[Hashable], order: int) -> Sequence[Hashable]:
    return tokens if order == 1 else list(zip(*[tokens[start:] for start in range(order)], strict=False))


def _clipped_matches(predicted: Sequence[Hashable], *references: Sequence[Hashable]) -> int:
    """Count the predicted items that match, each at most as often as it occurs in any one reference."""
    common = set(predicted).intersection(references[0] if len(references) == 1 else chain(*references))
    if len(common) <= _FEW_ITEMS:
        predicted_counts, *reference_counts = (map(items.count, common) for items in (predicted, *references))
    else:
        predicted_counts, *reference_counts = (
            map(Counter(items).__getitem__, common) for items in (predicted, *references)
        )
    limits = map(max, *reference_counts) if len(reference_counts) > 1 else reference_counts[0]
    return sum(map(min, predicted_counts, limits))


def _reference_tuples(references: References) -> Iterator[tuple[str, ...]]:
    """Yield each reply's references as a tuple. Blank references are dropped, unless all are blank."""
    for given in references:
        yield (given,) if isinstance(given, str) else tuple(text for text in given if text.strip()) or ("",)


def _matches(predicted: Sequence[str], references: Sequence[Sequence[str]]) -> list[int]:
    matches = [0] * len(ORDERS)
    for order in ORDERS:
        matches[order - 1] = _clipped_matches(
            _grams(predicted, order), *[_grams(tokens, order) for tokens in references]
        )
        if not matches[order - 1]:
            break
    return matches


def _closest_length(predicted: Sequence[str], references: Sequence[Sequence[str]]) -> int:
    return min(map(len, references), key=lambda length: (abs(length - len(predicted)), length))


def _best_overlap(predicted: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[int, int]:
    """Find the reference with the best F1. Return its match count, and its length plus the reply's.

    Of several references with the same F1, the shortest is used.
    """
    overlaps = [(_clipped_matches(predicted, tokens), len(predicted) + len(tokens)) for tokens in references]
    return max(overlaps, key=lambda overlap: (overlap[0] / max(overlap[1], 1), -overlap[1]))


def _token_counts(predicted: Sequence[str], references: Sequence[Sequence[str]]) -> list[int]:
    return [
        1,
        len(predicted),
        max(len(predicted) - 1, 0),
        _closest_length(predicted, references),
        *_matches(predicted, references),
        # NLTK counts one candidate n-gram even if the reply has fewer than n tokens.
        *(max(len(predicted) - order + 1, 1) for order in ORDERS),
        *_best_overlap(predicted, references),
        *_best_overlap("".join(predicted), ["".join(tokens) for tokens in references]),
    ]


@cache
def _sacrebleu(tokenizer: str) -> BLEU:
    return BLEU(tokenize=tokenizer)


def _sacrebleu_counts(prediction: str, references: Sequence[str], language: str) -> list[int]:
    tokenize = _sacrebleu(sacrebleu_tokenizer(language)).tokenizer
    predicted, *expected = (
        tokenize(unicodedata.normalize("NFKC", text).rstrip()).split() for text in (prediction, *references)
    )
    candidates = (max(len(predicted) - order + 1, 0) for order in ORDERS)
    return [len(predicted), _closest_length(predicted, expected), *_matches(predicted, expected), *candidates]
