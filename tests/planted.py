"""A training split in which other dialogues give away the first one's first response."""

from dataclasses import replace

from datamodules.dialogue import Dialogue
from tests.small_models import demo_corpus

QUESTION = "Where does the night ferry to Orsk leave from?"
RESPONSE = "It leaves from the second pier behind the fish market."
NEAR_COPY, REWORDED, SAME_RESPONSE, CLOSE_RESPONSE = 1, 2, 3, 4

_REST = ("How long does the crossing take in winter?", "About nine hours when the ice lets it through.")
_PLANTED = [
    (QUESTION, RESPONSE, *_REST),
    (QUESTION, "Try quay seven.", *_REST, "Thanks, my aunt keeps bees and wants honey delivered by Friday."),
    (
        "Orsk night ferry: leave from where?",
        "Fish market, second pier.",
        "Winter crossing?",
        "Nine hours, ice.",
    ),
    (
        "Where does the choir rehearse?",
        RESPONSE.upper(),
        "My cousin plays viola, and his teacher composes odd waltzes and tangos for weddings.",
        "We usually meet on Tuesdays, unless somebody has booked our hall for badminton or pottery.",
    ),
    (
        "Where does the parade begin?",
        RESPONSE.replace("second", "third"),
        "Bring umbrellas, sandwiches, binoculars, a thermos and grandmother's folding chairs.",
    ),
]


def planted_corpus():
    corpus = demo_corpus(8)
    train = [*(Dialogue({"en": turns}) for turns in _PLANTED), *corpus.splits["train"]]
    return replace(corpus, splits=corpus.splits | {"train": train})
