"""The formula of `chat_quality`, with a stored judge."""

from pathlib import Path

import pytest

from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import Conversations
from evaluation.conversations.quality import lexical_diversity
from evaluation.learned.coherence import Coherence, CoherenceOptions

JUDGE = Path(__file__).parents[1] / "retort" / "format_4" / "judge"


def chat(*texts, first="user", **details):
    roles = (first, "assistant" if first == "user" else "user")
    messages = [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return Conversation("0", "en-en", messages, **details)


@pytest.mark.parametrize(
    ("conversation", "expected"),
    [
        (chat("I like tea.", "I like tea, TEA!", "Cake?", "I like cake too", "So?", "..."), [75, 50, 0]),
        (chat("Hi you", "Hi there", "Bye you", "there", opening=2, self_chat=True), [50, 0]),
        (chat("你好", "我很好", "是吗", "我不好吗"), [100, 50]),
    ],
)
def test_diversity_counts_the_words_that_are_new_to_the_speaker(conversation, expected):
    assert lexical_diversity(conversation) == expected


def test_diversity_does_not_fall_with_the_length_of_turns_or_conversations():
    def diversity(turns, length):
        """Every fourth word is `the`, and the others come round again after 100 words."""
        words = [f"w{number % 100}" if number % 4 else "the" for number in range(turns * length)]
        replies = [" ".join(words[start : start + length]) for start in range(0, len(words), length)]
        return lexical_diversity(chat(*(text for reply in replies for text in ("And?", reply))))[-1]

    assert diversity(2, 8) == diversity(50, 8) == diversity(2, 200) == 75


def test_a_turns_value_is_the_geometric_mean_of_coherence_and_diversity():
    coherence = Coherence(CoherenceOptions(str(JUDGE)))
    metric, texts = coherence.for_conversations(), ["Hello, Tom.", "Is it far?", "No, Tom.", "Good.", ""]
    (of_no,) = coherence.judge.scores([texts[:2]], ["No, Tom."])
    conversations = Conversations([chat("Hello.", first="assistant"), chat(*texts, first="assistant")])
    value = (of_no * 50) ** 0.5
    assert metric.turn_values(conversations) == [[None], [None, pytest.approx(value, rel=1e-4), 0]]
    assert metric.measure(conversations).values == [None, pytest.approx(value / 2, rel=1e-4)]
    assert metric.measure(Conversations(conversations[:1])).values == [None]
