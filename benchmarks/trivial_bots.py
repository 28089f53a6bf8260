"""Check that bots which cannot hold a conversation get a lower `chat_quality` than people do.

Usage: `python benchmarks/trivial_bots.py JUDGE`, with a folder from `retort judge data=dailydialog`.
Each bot takes the second speaker's place in novel validation dialogues. The first speaker's turns stay.
"""

import argparse
import random
from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import ttest_rel

from datamodules.audit.audited import AuditedCorpus
from evaluation.conversations.conversation import Conversation
from evaluation.conversations.metric import ConversationMetric, Conversations
from evaluation.learned.coherence import Coherence, CoherenceOptions
from evaluation.scores.baselines import constant_reply
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.config.targets import read_corpus
from retort.config.typed import typed_config
from speed.inputs import corpus_root

PEOPLE = "people"
# A language model wrote both lists. A bot asks every question in its list before it repeats one.
STOCK_QUESTIONS = (
    *("What do you do for a living?", "Do you have any pets?", "Where are you from?", "How was your day?"),
    *("What is your favorite food?", "Do you like music?", "What are your hobbies?", "How old are you?"),
    *("Have you seen any good movies lately?", "Do you play sports?", "Any plans for the weekend?"),
)
FOLLOW_UP_QUESTIONS = (
    *("Really? Why is that?", "What do you mean?", "Can you tell me more?", "Are you sure?", "How come?"),
    *("What happened then?", "Is that so?", "How do you feel about it?", "Anything else?", "Like what?"),
)

Bot = Callable[[Sequence[str]], Sequence[str]]  # maps a dialogue to the second speaker's new turns


def trivial_bots(training_responses: Sequence[str]) -> dict[str, Bot]:
    rng, constant = random.Random(0), constant_reply(training_responses)

    def drawing_from(texts: Sequence[str]) -> Bot:
        return lambda dialogue: rng.sample(texts, min(len(texts), len(dialogue))) * len(dialogue)

    return {
        "parrot": lambda dialogue: dialogue[::2],
        "constant": lambda dialogue: [constant] * len(dialogue),
        "stock questions": drawing_from(STOCK_QUESTIONS),
        "follow-up questions": drawing_from(FOLLOW_UP_QUESTIONS),
        "random": drawing_from(training_responses),
    }


def conversations_of(bot: Bot, dialogues: Sequence[Sequence[str]]) -> Conversations:
    conversations = Conversations([])
    for number, dialogue in enumerate(dialogues):
        replies, messages = bot(dialogue), []
        for turn in range(len(dialogue) // 2):
            messages.append({"role": "user", "content": dialogue[2 * turn]})
            messages.append({"role": "assistant", "content": replies[turn]})
        conversations.append(Conversation(str(number), "en-en", messages))
    return conversations


def scores_by_bot(
    metric: ConversationMetric, dialogues: Sequence[Sequence[str]], training_responses: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return each dialogue's score, with the people's own turns and with each bot's turns."""
    bots: dict[str, Bot] = {PEOPLE: lambda dialogue: dialogue[1::2], **trivial_bots(training_responses)}
    return {
        name: np.array(metric.measure(conversations_of(bot, dialogues)).values) for name, bot in bots.items()
    }


def dailydialog_texts(count: int) -> tuple[list[tuple[str, ...]], list[str]]:
    """Return `count` novel validation dialogues of at least eight turns, and the training responses."""
    values = compose_config(parse_overrides(["data=dailydialog", *corpus_root("dailydialog")]))
    corpus = AuditedCorpus.audit(read_corpus(values), typed_config(values).data)
    is_novel = corpus.in_subset("valid", "novel")
    novel = [corpus.splits["valid"][row].utterances["en"] for row in np.flatnonzero(is_novel)]
    responses = [text for dialogue in corpus.splits["train"] for text in dialogue.utterances["en"][1:]]
    return [dialogue for dialogue in novel if len(dialogue) >= 8][:count], responses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("--dialogues", type=int, default=60)
    arguments = parser.parse_args()
    chat_quality = Coherence(CoherenceOptions(arguments.judge)).for_conversations()
    scores = scores_by_bot(chat_quality, *dailydialog_texts(arguments.dialogues))
    people = scores.pop(PEOPLE)
    print(f"{PEOPLE}: {people.mean():.1f} in {len(people)} dialogues")
    for name, of_bot in scores.items():
        low, high = ttest_rel(people, of_bot).confidence_interval()
        print(
            f"{name}: {of_bot.mean():.1f}, which is {low:.1f} to {high:.1f} below people (95% CI), and "
            f"lower in {(of_bot < people).sum()} dialogues"
        )
