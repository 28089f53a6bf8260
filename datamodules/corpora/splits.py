"""Creation of the splits that a corpus lacks.

A unit is a group of related dialogues, such as the branches of one reply tree, or a single dialogue that has
no group. A unit's split is decided by a hash of the seed and the unit's group or text, so it does not depend
on the order or number of other units. Units that nearly copy each other form a cluster. The whole cluster
goes to the split of one randomly chosen member, its leader.
"""

import hashlib
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from datamodules.audit.copy_search import CopySearch, Flags
from datamodules.audit.grams import Integers, PhraseTable
from datamodules.audit.overlap import LEAK_THRESHOLD
from datamodules.audit.pairs import prompt_of, with_prompts_of
from datamodules.audit.terms import audit_language, audited_text
from datamodules.dialogue import SPLITS, Corpus, Dialogue
from retort_core.errors import UserError
from retort_core.files import text_hash

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.1  # the share of the units in each new held-out split
MAX_HELD_OUT = 5_000  # a new held-out split stops growing at this many dialogues
# Held-out units are chosen among this many candidates, which keeps the search for their copies linear.
MAX_CANDIDATES = 50_000

_TRAIN = 0  # the training split's id. The new held-out splits have ids from 1.


def complete_splits(
    existing: dict[str, list[Dialogue]],
    seed: int,
    source: str,
    for_testing: bool = False,
    title: str = "The corpus",
) -> Corpus:
    """Return all three splits, creating any that are missing from `existing`.

    Missing splits are taken from the first of train, valid and test that is present. With `for_testing`, a
    single split is not divided, and becomes the test split. `title` names the data in the note on the split.
    """
    if for_testing and len(existing) == 1:
        return Corpus({"train": [], "valid": [], "test": next(iter(existing.values()))})
    missing = [split for split in SPLITS if split not in existing]
    if not missing:
        return Corpus({split: existing[split] for split in SPLITS})
    split_to_divide = next(split for split in SPLITS if split in existing)
    new_held_out = [split for split in SPLITS[1:] if split in missing or split == split_to_divide]
    pool = existing[split_to_divide]
    units = _units(pool)
    if len(units) <= len(new_held_out):
        kind, advice = "dialogues", ""
        if len(units) < len(pool):
            kind = "groups of dialogues"
            advice = (
                " Name another field in data.group_column, or turn groups off with data.group_column=none."
            )
        elif len(pool) == 1:
            advice = " If it is one long chat, divide it into dialogues with data.pause, such as 6h."
        raise UserError(
            f"{source} has too few {kind} ({len(units)}) to create the missing {' and '.join(missing)} "
            f"split{'s' if len(missing) > 1 else ''}.{advice}"
        )

    unit_split_ids, copies_together = _assign_units(
        [[pool[index] for index in unit] for unit in units], seed, len(new_held_out)
    )
    split_ids = np.empty(len(pool), int)
    split_ids[[index for unit in units for index in unit]] = unit_split_ids.repeat(list(map(len, units)))
    splits = dict(existing)
    for split_id, split in enumerate(["train", *new_held_out]):
        splits[split] = [pool[index] for index in np.flatnonzero(split_ids == split_id).tolist()]
    repeated_prompts = _drop_repeated_prompts(splits, new_held_out)

    sizes = ", ".join(f"{split} {len(splits[split]):,}" for split in ["train", *new_held_out])
    origin = "its dialogues" if len(existing) == 1 else f"its {split_to_divide} dialogues"
    note = (
        f"{title} has no {' or '.join(missing)} split, so {origin} were split at random with "
        f"data.split_seed={seed}: {sizes}. "
    )
    if len(units) < len(pool):
        note += f"The dialogues form {len(units):,} groups, and each group was kept in one split. "
    if repeated_prompts:
        note += f"Held-out pairs left out because another split has their prompt: {repeated_prompts:,}. "
    if not copies_together:
        note += "There are too many near copies to keep them in the same split, so expect leaks."
    elif len(units) == len(pool):
        note += "Near copies were kept in the same split."
    note = note.rstrip()
    log.log(logging.INFO if copies_together else logging.WARNING, "%s", note)
    return Corpus({split: splits[split] for split in SPLITS}, [note])


def grouped_by_prompt(dialogues: list[Dialogue]) -> list[Dialogue]:
    """Make a group of the preference pairs that share a prompt. Pairs in a larger group stay in that one."""
    if not any(prompts := list(map(prompt_of, dialogues))):
        return dialogues
    prompt_counts = Counter(filter(None, prompts))
    group_sizes = Counter(dialogue.group for dialogue in dialogues)
    return [
        replace(dialogue, group=f"prompt {text_hash(json.dumps(prompt))[:16]}")
        if prompt
        and prompt_counts[prompt] > 1
        and (dialogue.group is None or group_sizes[dialogue.group] == 1)
        else dialogue
        for dialogue, prompt in zip(dialogues, prompts, strict=True)
    ]


def _drop_repeated_prompts(splits: dict[str, list[Dialogue]], new_held_out: Sequence[str]) -> int:
    """Remove the new held-out pairs whose prompt another split has, in place, and return their number.

    This happens when several conversations open with the same words. Joining their groups instead could make
    one group of most of the corpus. A split is never emptied: the audit then flags its pairs as leaked.
    """
    dropped = 0
    for split in new_held_out:
        others = (dialogue for name in splits if name != split for dialogue in splits[name])
        repeated = with_prompts_of(others, splits[split])
        if len(repeated) < len(splits[split]):
            splits[split] = [pair for number, pair in enumerate(splits[split]) if number not in repeated]
            dropped += len(repeated)
    return dropped


def _units(pool: Sequence[Dialogue]) -> list[list[int]]:
    """Return the positions of each unit's dialogues."""
    units: dict[str | int, list[int]] = {}
    for index, dialogue in enumerate(pool):
        units.setdefault(index if dialogue.group is None else dialogue.group, []).append(index)
    return list(units.values())


@dataclass(frozen=True)
class _RandomDraws:
    """Each unit's random numbers, in the order in which the units are held out."""

    sort_key: np.ndarray  # uniform in [0, 1), and ascending. Units with low values are held out.
    split_id: Integers  # the id of the split that the unit joins if it is held out
    priority: Integers  # the member with the lowest priority leads its cluster
    dialogues: Integers  # the number of dialogues in the unit
    new_split_count: int  # the number of held-out splits to create

    @property
    def expected_units(self) -> int:
        """The expected number of units in each new held-out split."""
        units = len(self.sort_key)
        return max(1, round(units * min(HELD_OUT_SHARE, MAX_HELD_OUT / self.dialogues.sum())))


def _assign_units(
    units: Sequence[Sequence[Dialogue]], seed: int, new_split_count: int
) -> tuple[Integers, bool]:
    """Return each unit's split id, and whether near copies could be kept together."""
    digests = b"".join(_digest(unit[0], seed) for unit in units)
    sort_key, split_id, priority = np.frombuffer(digests, "<u8").reshape(-1, 3).T
    order = np.argsort(sort_key, kind="stable")
    sizes = np.array(list(map(len, units)))
    draws = _RandomDraws(
        sort_key[order] / 2**64,
        (split_id[order] % new_split_count + 1).astype(int),
        priority[order],
        sizes[order],
        new_split_count,
    )

    split_ids = _assign_keeping_copies_together(
        [_as_one_dialogue(units[index]) for index in order.tolist()], draws
    )
    counts = np.bincount(split_ids, minlength=new_split_count + 1)
    # Give up on clusters if the training split is empty, or if a held-out split has less than a quarter of
    # its expected size.
    copies_together = bool(counts[_TRAIN] > 0 and 4 * counts[1:].min() >= draws.expected_units)
    if not copies_together:
        split_ids = _assign_clusters(draws, np.arange(len(units)), np.ones(len(units), bool))
    return split_ids[np.argsort(order)], copies_together


def _digest(dialogue: Dialogue, seed: int) -> bytes:
    """Hash the dialogue's group or, if it has none, its text."""
    # The text is in one fixed language, so that all languages get the same split.
    key = "\n".join(audited_text(dialogue)) if dialogue.group is None else dialogue.group
    key = unicodedata.normalize("NFKC", key)  # editors differ in how they save accents and spaces
    return hashlib.blake2b(f"{seed}\n{key}".encode(), digest_size=24).digest()


def _as_one_dialogue(unit: Sequence[Dialogue]) -> Dialogue:
    """Join a group's utterances, so that two groups do not count as copies for sharing one greeting."""
    if len(unit) == 1:
        return unit[0]
    utterances = {text for dialogue in unit for text in audited_text(dialogue)}
    return Dialogue({audit_language(list(unit[0].utterances)): tuple(sorted(utterances))})


def _assign_keeping_copies_together(units: list[Dialogue], draws: _RandomDraws) -> Integers:
    candidates = min(len(units), MAX_CANDIDATES)
    table = PhraseTable.build(units[:candidates], units[candidates:])
    search = CopySearch(table, np.arange(candidates), np.arange(len(units)), LEAK_THRESHOLD)
    clusters = _clusters_of_copies(search, len(units))

    # Three kinds of cluster stay in training: large ones, those with a member that is not a candidate, and
    # those with a member that consists only of phrases that are common in the corpus.
    can_hold_out = np.bincount(clusters) <= 2 * draws.expected_units
    can_hold_out[clusters[candidates:]] = False
    can_hold_out[clusters[:candidates][search.has_only_common_phrases]] = False
    del search
    # Repeat until the leak audit would flag no held-out unit. The audit may find copies that clustering
    # missed, because the audit counts common phrases in the training split alone.
    while True:
        split_ids = _assign_clusters(draws, clusters, can_hold_out)
        held_out, train = np.flatnonzero(split_ids != _TRAIN), np.flatnonzero(split_ids == _TRAIN)
        if not (held_out.size and train.size):
            return split_ids
        audit = CopySearch(table, held_out, train, LEAK_THRESHOLD)
        leaked = audit.has_only_common_phrases | (audit.closest()[1] >= LEAK_THRESHOLD)
        if not leaked.any():
            return split_ids
        can_hold_out[clusters[held_out[leaked]]] = False


def _assign_clusters(draws: _RandomDraws, clusters: Integers, can_hold_out: Flags) -> Integers:
    """Return each unit's split id. `can_hold_out` has a flag for each cluster."""
    by_priority = np.argsort(draws.priority, kind="stable")
    leaders = by_priority[np.unique(clusters[by_priority], return_index=True)[1]]
    queue = np.argsort(leaders)  # the clusters, sorted by their leader's rank
    queue = queue[can_hold_out[queue]]
    units, dialogues = np.bincount(clusters), np.bincount(clusters, draws.dialogues)

    split_ids = np.full(len(units), _TRAIN)
    drawn = queue[draws.sort_key[leaders[queue]] < HELD_OUT_SHARE * draws.new_split_count]
    for split_id in range(1, draws.new_split_count + 1):
        chosen = drawn[draws.split_id[leaders[drawn]] == split_id]
        split_ids[chosen[dialogues[chosen].cumsum() - dialogues[chosen] < MAX_HELD_OUT]] = split_id

    # In a small corpus, a split may get under half of its share by chance. It then takes the next clusters.
    shares = [
        len(clusters) - draws.new_split_count * draws.expected_units,
        *[draws.expected_units] * draws.new_split_count,
    ]
    minimums = [max(1, share // 2) for share in shares]
    counts = np.bincount(split_ids, units, minlength=len(minimums))
    for split_id, minimum in enumerate(minimums):
        for cluster in queue:
            if counts[split_id] >= minimum:
                break
            current_id = split_ids[cluster]
            if current_id != split_id and counts[current_id] - units[cluster] >= minimums[current_id]:
                counts[current_id] -= units[cluster]
                counts[split_id] += units[cluster]
                split_ids[cluster] = split_id
    return split_ids[clusters]


def _clusters_of_copies(search: CopySearch, count: int) -> Integers:
    """Return a cluster number for each unit. Units that a chain of near copies connects share a number."""
    clusters = np.arange(count)
    for queries, copies in search.copies():
        left, right = clusters[queries], clusters[copies]
        apart = left != right
        if apart.any():
            links = sparse.coo_array(
                (np.ones(apart.sum(), bool), (left[apart], right[apart])), (count, count)
            )
            clusters = connected_components(links, directed=False)[1][clusters]
    return np.unique(clusters, return_inverse=True)[1]  # merging leaves gaps in the numbers
