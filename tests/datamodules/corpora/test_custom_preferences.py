"""Rejected replies in the usual preference formats, and the splits of preference files."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

from datamodules.corpora import custom
from datamodules.dialogue import ACTS, TOPICS, ReadRequest
from evaluation.ratings.live_folder import GradedConversation, Pick
from retort_core.errors import UserError

PAST, GOOD, BAD = ["Tea?", "Green, please.", "Sugar?"], "No, thank you.", "No idea."


def chat(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[turn % 2], content: text} for turn, text in enumerate(texts)]


def transcript(*texts):
    return "".join(f"\n\n{('Human', 'Assistant')[turn % 2]}: {text}" for turn, text in enumerate(texts))


def share_gpt(*texts):
    return chat(*texts, role="from", content="value", names=("human", "gpt"))


def pairs_in(dialogues):
    return [(list(each.texts("en")[:-1]), each.texts("en")[-1], each.rejected) for each in dialogues]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


# Each format's other fields, and how it writes a reply.
FORMATS = {
    "TRL, conversational": ({"prompt": chat(*PAST)}, lambda reply: chat(*PAST, reply)[-1:]),
    "TRL, implicit prompt": ({}, lambda reply: chat(*PAST, reply)),
    "Anthropic HH": ({}, lambda reply: transcript(*PAST, reply)),
    "HH with a prompt": ({"prompt": transcript(*PAST, "")}, lambda reply: f" {reply}"),
    "UltraFeedback": (
        {"prompt": PAST[0], "messages": chat(*PAST, GOOD), "score_chosen": 8},
        lambda reply: chat(*PAST, reply),
    ),
    "LLaMA-Factory, Alpaca": ({"instruction": PAST[2], "input": "", "history": [PAST[:2]]}, str),
    "LLaMA-Factory, ShareGPT": ({"conversations": share_gpt(*PAST)}, lambda reply: share_gpt("", reply)[1]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_preference_keeps_its_rejected_reply(read_records, warned, name):
    fields, written = FORMATS[name]
    dialogues = read_records([fields | {"chosen": written(GOOD), "rejected": written(BAD)}])
    assert pairs_in(dialogues) == [(PAST, GOOD, BAD)] and not warned()


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
            [(["The sky is"], "blue.", "black.")],
        ),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            [(["The sky is"], "blue.", "black.")],
        ),
        ({"chosen": "天是蓝的。", "rejected": "天是绿的。"}, [(["天是"], "蓝的。", "绿的。")]),
        (
            {"system": "Be brief.", "question": "Tea?", "chosen": GOOD, "rejected": BAD},
            [(["Be brief.", "Tea?"], GOOD, BAD)],
        ),
        ({"instruction": "Tea?", "chosen_response": GOOD, "rejected_response": BAD}, [(["Tea?"], GOOD, BAD)]),
        (
            {"prompt": "Tea?", "chosen": GOOD, "rejected": [BAD, "Hm."]},
            [(["Tea?"], GOOD, BAD), (["Tea?"], GOOD, "Hm.")],
        ),
        (
            {"prompt": "User: Tea?", "chosen": "Bot: Yes.", "rejected": "Bot: No."},
            [(["Tea?"], "Yes.", "No.")],
        ),
        ({"prompt": "Tea?", "chosen": GOOD, "rejected": None}, [(["Tea?"], GOOD, None)]),
        ({"prompt": "Tea?", "chosen": GOOD, "rejected": " \0"}, [(["Tea?"], GOOD, "")]),
    ],
)
def test_preferences_in_plain_text(read, record, expected):
    assert pairs_in(read("a.jsonl", jsonl([record]))) == expected


@pytest.mark.parametrize(
    ("past", "rejected"),
    [(PAST, transcript("Tea?", "Black.", "Sugar?", BAD)), (PAST[:1], transcript("Tea?", "")), (PAST, 0.5)],
)
def test_a_reply_to_another_context_is_no_pair(read, warned, past, rejected):
    dialogues = read("a.jsonl", jsonl([{"chosen": transcript(*past, GOOD), "rejected": rejected}]))
    assert pairs_in(dialogues) == [(past, GOOD, None)]
    (warning,) = warned()
    assert "line 1" in warning and "rejected replies were left out" in warning


@pytest.mark.parametrize("prompt", [{"prompt": ""}, {"topic_sentence": "Tea?"}])
def test_a_shared_first_word_is_no_prompt_if_the_record_may_have_another(read, prompt):
    with pytest.raises(UserError, match="holds no dialogues"):
        read("a.jsonl", jsonl([prompt | {"chosen": GOOD.replace(",", ""), "rejected": BAD}]))


def test_the_manuals_recipe_reads_openais_format(read):
    page = (Path(__file__).parents[3] / "docs" / "your-data.md").read_text()
    (select,) = re.findall(r"OpenAI's preference pairs \| `'data.select=(.*)'`", page)
    replies = {"preferred_output": chat("", GOOD)[1:], "non_preferred_output": chat("", BAD)[1:]}
    record = {"input": {"messages": chat(*PAST), "tools": []}} | replies
    assert pairs_in(read("a.jsonl", jsonl([record]), select=select)) == [(PAST, GOOD, BAD)]


def test_a_pair_keeps_the_labels_of_its_response(read):
    record = {"prompt": chat(*PAST), "chosen": GOOD, "rejected": BAD}
    labels = {"topic": "work", "act": "inform", "emotion": ["unheard of"]}
    (pair,) = read("a.jsonl", jsonl([record | {"labels": labels}]))
    assert (TOPICS[pair.topic], ACTS[pair.acts[-1]], pair.emotions) == ("work", "inform", None)


def test_the_files_of_a_live_rating_are_read_as_they_are(read):
    who = {"conversation_id": "c1", "rater": "ann"}
    chosen, rejected = (chat("", reply)[1:] for reply in (GOOD, BAD))
    systems = {"chosen_system": "gpt", "rejected_system": "knn", "chosen_position": 0}
    pick = Pick(**who, **systems, prompt=chat(*PAST), chosen=chosen, rejected=rejected)
    assert pairs_in(read("pairs.jsonl", pick.model_dump_json())) == [(PAST, GOOD, BAD)]
    graded = GradedConversation(**who, system="gpt + knn", rating=3, grades={}, messages=chat(*PAST, GOOD))
    (dialogue,) = read("conversations.jsonl", graded.model_dump_json())
    assert dialogue.texts("en") == (*PAST, GOOD)


def numbered_pair(prompt, number):
    """Return a pair whose long replies share no phrase with any other, so that only its prompt links it."""
    chosen, rejected = (" ".join(f"{side}{number}w{word}" for word in range(20)) for side in "cr")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def splits_of(write, records):
    path = write({"a.jsonl": jsonl(records)}) / "a.jsonl"
    return custom.read(ReadRequest(path, ("en",)), custom.CustomOptions())


@pytest.mark.parametrize("ids", ["none", "one per record", "one per conversation"])
def test_pairs_of_one_prompt_stay_in_one_split(write, ids):
    records = [numbered_pair(f"p{number % 60}", number) for number in range(180)]
    if ids == "one per record":
        records = [record | {"conversation_id": number} for number, record in enumerate(records)]
    elif ids == "one per conversation":  # every conversation opens with the same word
        records = [record | {"conversation_id": number % 60} for number, record in enumerate(records)]
        records += [numbered_pair("Hi", -number) | {"conversation_id": number} for number in range(60)]
    corpus, splits_by_prompt = splits_of(write, records), defaultdict(set)
    for split, dialogues in corpus.splits.items():
        for dialogue in dialogues:
            splits_by_prompt[dialogue.texts("en")[0]].add(split)
    assert all(len(splits) == 1 for splits in splits_by_prompt.values()) and all(corpus.splits.values())
    left_out = len(records) - sum(map(len, corpus.splits.values()))
    if ids == "one per conversation":
        assert 0 < left_out < 30 and f"has their prompt: {left_out}." in corpus.notes[0]
    else:
        assert not left_out and len({each.group for each in corpus.splits["test"]}) * 3 == len(
            corpus.splits["test"]
        )


def test_rejected_replies_do_not_move_a_pair_whose_prompt_is_unique(write):
    records = [numbered_pair(f"p{number}", number) for number in range(60)]
    with_rejected = splits_of(write, records).splits
    without = splits_of(write, [record | {"rejected": None} for record in records]).splits
    for split, dialogues in without.items():
        assert [each.utterances for each in dialogues] == [each.utterances for each in with_rejected[split]]
