"""The scores of whole conversations, against values that were worked out from their definitions."""

import numpy as np
import pytest

from evaluation.conversations.catalogue import CONVERSATION_METRICS
from evaluation.conversations.conversation import Conversation, read_conversations, write_conversations
from evaluation.conversations.metric import ConversationMetric, Conversations
from evaluation.training_text import TrainingText
from retort_core.errors import UserError

TRAINING = TrainingText(
    {
        "en": ["where is the station", "the weather is nice today", "I would like some tea"],
        "zh": ["车站在哪里", "今天天气很好", "我想喝一点茶"],
    }
)


def chat(*turns, opening=1, self_chat=False, task="en-en"):
    """The user speaks first."""
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
    return Conversation("0", task, messages, opening, self_chat)


def measured(name, *conversations):
    return CONVERSATION_METRICS[name].measure(Conversations(conversations, TRAINING))


def test_only_the_systems_turns_after_the_opening_are_scored():
    turns = "hi", "one two three", "four five", "One, two! Four five", "four five", "six six six"
    assert measured("chat_repetition", chat(*turns, opening=2)).by_turn == pytest.approx([100 / 3, 50])
    assert measured("chat_echo", chat(*turns, opening=2)).by_turn == pytest.approx([100 / 3, 0])
    # The partner's repeated "four five" is a loop only if the system wrote it.
    assert measured("chat_turns_to_loop", chat(*turns, opening=2)).values == [2]
    self_chat = chat(*turns, opening=2, self_chat=True)
    assert measured("chat_turns_to_loop", self_chat) == ([2], [100, 100, 0, 0])
    assert measured("chat_repetition", self_chat).values == pytest.approx([(0 + 100 / 3 + 100 + 50) / 4])


def test_a_persona_is_not_a_turn():
    messages = [{"role": "system", "content": "I like tea"}, {"role": "assistant", "content": "I like tea"}]
    conversation = Conversation("0", "en-en", messages, opening=1)
    assert [measured(name, conversation).values for name in CONVERSATION_METRICS] == [[0], [0], [1], [0]]


def test_a_near_copy_of_any_earlier_turn_is_a_loop():
    looping = chat("I do not know that", "why not", "just because", "I do not know that, sorry", "ok", "new")
    varied = chat("I do not know that", "why not", "just because", "I do not care", "ok", "new")
    short = chat("yes", "no")
    assert measured("chat_turns_to_loop", looping, varied, short) == ([1, 3, 1], [100, 50, 50])


@pytest.mark.parametrize("silence", ["", " ", "..."])
@pytest.mark.parametrize("name", CONVERSATION_METRICS)
def test_silence_gets_the_worst_score(name, silence):
    metric = CONVERSATION_METRICS[name]
    worst = metric.value_range[0 if metric.higher_is_better else 1]
    assert measured(name, chat("hello", silence, "anyone there", silence)).values == [worst]


def test_chinese_is_compared_by_characters():
    conversation = chat("你好吗", "我很好。", "天气很好", "天气很好啊", task="zh-zh")
    assert measured("chat_repetition", conversation).by_turn == [0, 25]
    assert measured("chat_echo", conversation).by_turn == [0, 75]
    assert measured("chat_turns_to_loop", conversation).values == [1]


def test_each_turn_is_checked_for_the_tasks_language():
    drifting = chat("车站在哪里", "the station is nice", "今天天气很好", "我想喝一点茶", task="zh-en")
    steady = chat("车站在哪里", "I like the weather", task="zh-en")
    assert measured("chat_wrong_language", drifting, steady) == ([50, 0], [0, 100])
    one_language = Conversations([steady], TrainingText({"en": ["tea"]}))
    assert not CONVERSATION_METRICS["chat_wrong_language"].applies_to_conversations(one_language)


class Given(ConversationMetric):
    value_range = (0, 1)

    def __init__(self, values):
        self.given = values

    def turn_values(self, conversations):
        return self.given


def test_a_metric_may_give_arrays_and_leave_turns_ungraded():
    conversations = Conversations([chat("a", "b", "c", "d")] * 3)
    given = [np.array([True, False]), [None, np.float32(1)], [None, None]]
    assert Given(given).measure(conversations) == ([0.5, 1, None], [1, 0.5])


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (None, "must define turn_values or conversation_values"),
        ([], "a list of values for each conversation"),
        ([0.5], "a value for each of the `replies`"),
        ([[float("nan")]], "gave nan"),
        ([["good"]], "gave 'good'"),
        ([[2]], "outside its value_range"),
    ],
)
def test_a_metrics_mistake_is_named(given, error):
    with pytest.raises(UserError, match=f"Given .*{error}"):
        Given(given).measure(Conversations([chat("a", "b")]))


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"\xff",
        b'{"id": "0", "task": "en-en", "messages": [{"content": "a"}]}',
        b'{"id": "0", "task": "en-en", "messages": [], "opening": 1}',
    ],
)
def test_conversations_are_read_back_and_a_damaged_line_is_named(tmp_path, line):
    file, conversation = tmp_path / "model.jsonl", chat("你好\u2028", "a\nb", self_chat=True)
    write_conversations(file, [conversation])
    assert read_conversations(file) == [conversation]
    file.write_bytes(file.read_bytes() + line)
    with pytest.raises(UserError, match=r"model\.jsonl, line 2 is not a conversation"):
        read_conversations(file)
