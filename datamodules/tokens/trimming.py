"""Trimming of a pretrained vocabulary to the pieces that the training text needs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from datamodules.tokens.tokenizer import text_only
from retort_core.errors import UserError

_TEXTS_PER_CALL = 20_000
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def trimmed(
    tokenizer: Tokenizer, texts: Iterable[str], fixed_ids: int, pieces: Iterable[str] = ()
) -> Tokenizer:
    """Return a smaller tokenizer that splits `texts` as before.

    Other text may be split into smaller pieces, but gets no new unknown tokens. Pieces keep their order, and
    ids below `fixed_ids` do not change. The given `pieces` are always kept.
    """
    definition = tokenizer.to_str()
    spec = json.loads(definition)
    model = spec["model"]
    affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] not in ("Unigram", "BPE") or affixes:
        raise UserError("This kind of tokenizer cannot be trimmed. Set model.trim_vocabulary=false.")
    ids = tokenizer.get_vocab()
    wanted = _used_ids(text_only(definition), texts) | set(range(fixed_ids))
    kept = {piece for piece, number in ids.items() if number in wanted} | _alphabet(ids)
    kept |= {token["content"] for token in spec["added_tokens"]} | set(pieces)
    (_trim_unigram if model["type"] == "Unigram" else _trim_bpe)(model, kept)

    in_order = [piece for piece, _ in model["vocab"]] if model["type"] == "Unigram" else list(model["vocab"])
    new_ids = {piece: number for number, piece in enumerate(in_order)}
    for token in spec["added_tokens"]:
        token["id"] = new_ids.setdefault(token["content"], len(new_ids))
    spec.update(post_processor=None, padding=None)  # both refer to the old ids, and Retort uses neither
    return Tokenizer.from_str(json.dumps(spec))


def _used_ids(tokenizer: Tokenizer, texts: Iterable[str]) -> set[int]:
    used, remaining = set[int](), iter(texts)
    while chunk := list(islice(remaining, _TEXTS_PER_CALL)):
        for encoded in tokenizer.encode_batch_fast(chunk, add_special_tokens=False):
            used.update(encoded.ids)
    return used


def _alphabet(pieces: Iterable[str]) -> set[str]:
    """Return the pieces that are needed to spell any text.

    These are the single characters, the bytes, and any piece that single characters cannot spell.
    """
    characters = {piece for piece in pieces if len(piece) == 1}
    return characters | {
        piece for piece in pieces if _BYTE.fullmatch(piece) or not characters.issuperset(piece)
    }


def _trim_unigram(model: dict[str, Any], kept: set[str]) -> None:
    unknown = None if model["unk_id"] is None else model["vocab"][model["unk_id"]]
    model["vocab"] = [entry for entry in model["vocab"] if entry[0] in kept or entry is unknown]
    if unknown is not None:
        model["unk_id"] = model["vocab"].index(unknown)


def _trim_bpe(model: dict[str, Any], kept: set[str]) -> None:
    """Trim a BPE model. A piece can only be built by merging, so the pieces that it merges are kept too."""
    parts: dict[str, list[str]] = defaultdict(list)
    for left, right in model["merges"]:
        parts[left + right] += [left, right]
    reached, waiting = {model["unk_token"]}, list(kept)
    while waiting:
        if (piece := waiting.pop()) not in reached:
            reached.add(piece)
            waiting += parts.get(piece, [])
    in_order = sorted(reached & model["vocab"].keys(), key=model["vocab"].get)
    model["vocab"] = {piece: number for number, piece in enumerate(in_order)}
    model["merges"] = [[left, right] for left, right in model["merges"] if left + right in reached]
