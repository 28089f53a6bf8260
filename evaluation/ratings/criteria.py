"""The human rating criteria of the XDailyDialog and HDLD papers, on a scale from 0 to 2."""

from dataclasses import dataclass

SCALE = (0, 1, 2)
DIALOGUE_LEVEL = "xdailydialog-dialogue"  # the key in CRITERIA for rating whole conversations
MAX_REPLIES = 50  # per conversation, when a rater chats with a system in `retort serve`

_CONVERSATION_UNIT = (
    "conversation with a system. If some turns are marked as a bot's, those are the system's replies: read "
    "the other turns, but do not rate them"
)


@dataclass(frozen=True)
class Criterion:
    name: str
    question: str
    grades: tuple[str, str, str] = ("bad", "borderline", "good")


CRITERIA = {
    "xdailydialog": (
        Criterion(
            "fluency",
            "Is the reply well formed?",
            ("broken and hard to follow", "has mistakes, but the meaning is clear", "reads naturally"),
        ),
        Criterion(
            "appropriateness",
            "Does the reply fit the context?",
            ("off the subject", "on the subject, but brings in unrelated matter", "fits"),
        ),
        Criterion(
            "informativeness",
            "Does the reply say something of its own?",
            ("a stock reply that is also off the subject", "a stock reply that fits", "a specific reply"),
        ),
    ),
    DIALOGUE_LEVEL: (
        Criterion(
            "coherence",
            "Over the whole conversation, how many of the system's replies are off the subject or "
            "contradict what came before?",
            ("more than two thirds", "more than one third", "one third at most"),
        ),
    ),
    "hdld": (
        Criterion("readability", "How easy is the reply to read?"),
        Criterion("coherency", "How well does the reply follow from the context?"),
        Criterion("informativeness", "Does the reply carry enough information?"),
    ),
}


def instructions(criteria: str) -> str:
    """Return the instructions that raters get with their spreadsheet. `criteria` is a key of CRITERIA."""
    unit = _CONVERSATION_UNIT if criteria == DIALOGUE_LEVEL else "context and a reply to it by B"
    paragraphs = [
        f"Each row of your sheet holds one {unit}. Enter 0, 1 or 2 under each of the headings below. "
        "Work alone, and judge each row by itself.",
        *(
            "\n".join(
                [
                    f"{criterion.name}: {criterion.question}",
                    *(f"  {grade} = {text}" for grade, text in enumerate(criterion.grades)),
                ]
            )
            for criterion in CRITERIA[criteria]
        ),
        "Ignore an apostrophe at the start of a cell: it stops the spreadsheet from computing the text. "
        "Leave the item column as it is, and save the sheet as CSV in UTF-8.",
    ]
    return "\n\n".join(paragraphs) + "\n"
