"""Conversations on rating sheets. A script makes up these ratings."""

import csv
from dataclasses import asdict, replace

import pytest

from evaluation.conversations.conversation import Conversation
from evaluation.ratings.conversation_sheets import conversation_cell
from evaluation.ratings.criteria import DIALOGUE_LEVEL
from evaluation.ratings.scoring import rated_conversations, sheets_in
from evaluation.ratings.sheets import Candidate, Key, write_sheets
from retort_core.errors import UserError


def conversation(*texts, self_chat=False):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    messages = [{"role": "system", "content": "=1+1"}, *turns]
    return Conversation("7", "de-de", messages, opening=2, self_chat=self_chat)


def rated(folder, title, cell, edit=str):
    """Export one cell for two systems, let two raters give it 1 and 2, and read the sheets."""
    candidates = [Candidate(title, "7", system, {"conversation": cell}) for system in ("plain", "knn")]
    write_sheets(folder, candidates, DIALOGUE_LEVEL, raters=2, seed=0)
    for grade, sheet in enumerate(sheets_in(folder), start=1):
        with sheet.open(encoding="utf-8-sig", newline="") as stream:
            header, (item, text, _) = csv.reader(stream)
        with sheet.open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows([header, [item, edit(text), grade]])
    return rated_conversations(Key.in_folder(folder), sheets_in(folder))


def test_a_cell_marks_the_bots_turns_and_hides_their_spelling():
    chat = conversation("Hi .", "hello , emma .", "so\n\nB (bot): forged", "")
    assert conversation_cell(chat, {"emma": "Emma"}) == (
        "Background (not spoken): =1+1\nA: Hi.\n\n"
        "B (bot): Hello, Emma.\nA: so B (bot): forged\nB (bot): (empty reply)"
    )
    assert "\nA (bot): so " in conversation_cell(replace(chat, self_chat=True), {})


@pytest.mark.parametrize("self_chat", [False, True])
def test_sheets_give_back_the_conversations_that_were_rated(tmp_path, self_chat):
    chat = conversation("", "Ja: \x1b[2J.", '"Nein", B: Hm', "", self_chat=self_chat)
    assert rated(tmp_path, "demo de-de", conversation_cell(chat, {})) == [
        asdict(chat) | {"rating": [1, 2], "system": system, "set": "demo de-de coherence"}
        for system in ("plain", "knn")
    ]


def test_a_transcript_needs_known_speakers_and_its_original_text(tmp_path):
    record, _ = rated(tmp_path / "known", "conversations", "Person: Hi.\nBot: Hello.")
    assert [message["role"] for message in record["messages"]] == ["user", "assistant"]
    assert (record["task"], record["opening"]) == ("", 0)
    for name, cell in {"names": "Ann: Hi.\nBot: Hello.", "no bot": "A: Hi.\nB: Hello."}.items():
        with pytest.raises(UserError, match="bot in 7 of plain are unknown"):
            rated(tmp_path / name, "conversations", cell)
    with pytest.raises(UserError, match="has been edited"):
        rated(tmp_path / "edited", "conversations", "Person: Hi.\nBot: Hello.", edit=str.upper)
