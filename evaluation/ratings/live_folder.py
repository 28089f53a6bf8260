"""The folder that stores a live rating: a blind test in which raters chat through `retort serve --rate`.

Raters either grade a conversation with one system, such as a model or a baseline, or pick the better of two
systems' replies. Each such answer is one line in a `.jsonl` file:

    setup.json           the systems, and what the raters are asked
    conversations.jsonl  the graded conversations
    pairs.jsonl          the picks between two replies, as preference pairs
    ties.jsonl           the pairs in which neither reply was better
    in_progress/         each rater's current conversation
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from evaluation.ratings.criteria import CRITERIA, SCALE
from retort_core.errors import UserError, errors_prefixed, require_choice
from retort_core.files import (
    read_json,
    read_versioned_json,
    sync_folder,
    text_hash,
    write_json,
    write_text,
)
from retort_core.json_values import json_values
from retort_core.lines import read_lines

LIVE_FORMAT = 1

Grade = Annotated[int, Field(ge=SCALE[0], le=SCALE[-1])]


class Setup(BaseModel):
    """What the raters are asked. It must stay the same for all answers in a folder."""

    task: str  # the languages of the rater and of the replies, such as `en-en`
    criteria: str | None  # a key of CRITERIA, or None if raters pick the better of two replies
    systems: dict[str, dict[str, Any]]  # each system's fingerprint, by its name

    @property
    def criterion_names(self) -> list[str]:
        return [criterion.name for criterion in CRITERIA[self.criteria]] if self.criteria else []


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class Reply(BaseModel):
    system: str
    text: str


class Conversation(BaseModel):
    """A rater's current conversation."""

    id: str
    rater: str
    messages: list[Message] = []
    system: str | None = None  # the system to be graded, which is assigned at the first message
    offered: list[Reply] = []  # the two replies that await the rater's pick, in their order on the page


class Answer(BaseModel):
    """A rater's answer, which is stored as one line of the file that the subclass names in `file_name`."""

    file_name: ClassVar[str]

    conversation_id: str  # `data=custom` keeps the lines with the same id in one split
    rater: str
    answered_at: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def question(self) -> tuple[str, int | None]:
        """A key for what was rated: the conversation's id and, in a `Comparison`, the prompt's length."""
        return self.conversation_id, None

    @property
    def rated_systems(self) -> frozenset[str]:
        raise NotImplementedError


class GradedConversation(Answer):
    file_name = "conversations.jsonl"

    system: str
    rating: float  # the mean of the grades
    grades: dict[str, Grade]  # by criterion
    messages: list[Message]

    @property
    def rated_systems(self) -> frozenset[str]:
        return frozenset([self.system])


class Comparison(Answer):
    """An answer about two replies to `prompt`."""

    prompt: list[Message]

    @property
    def question(self) -> tuple[str, int]:
        return self.conversation_id, len(self.prompt)


class Pick(Comparison):
    """A preference pair. Its prompt and replies are lists of messages, as in TRL's conversational format."""

    file_name = "pairs.jsonl"

    chosen: tuple[Message]
    rejected: tuple[Message]
    chosen_system: str
    rejected_system: str
    chosen_position: Literal[0, 1]  # 0 if the chosen reply came first on the page

    @property
    def rated_systems(self) -> frozenset[str]:
        return frozenset([self.chosen_system, self.rejected_system])


class Tie(Comparison):
    file_name = "ties.jsonl"

    replies: tuple[Reply, Reply]
    identical: bool  # whether the replies looked the same, in which case the rater was not asked

    @property
    def rated_systems(self) -> frozenset[str]:
        return frozenset(reply.system for reply in self.replies)


Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class LiveFolder:
    """The files of a live rating. Each write is atomic, so a killed server leaves no partial line."""

    path: Path

    @property
    def setup_file(self) -> Path:
        return self.path / "setup.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def in_progress(self) -> Path:
        return self.path / "in_progress"

    def read_setup(self) -> Setup:
        content = read_versioned_json(self.setup_file, LIVE_FORMAT)
        with errors_prefixed(f"{self.setup_file}: "):
            setup = _validated(Setup, content)
            if setup.criteria is not None:
                require_choice("criteria", setup.criteria, CRITERIA)
        return setup

    def write_setup(self, setup: Setup) -> None:
        write_json(self.setup_file, {"format": LIVE_FORMAT, **setup.model_dump()})

    def read_answers(self, setup: Setup) -> list[Answer]:
        """Read every answer, and check it against the setup, since users may edit the files."""
        answers, places = [], dict[tuple[str, int | None], str]()
        kinds: list[type[Answer]] = [GradedConversation] if setup.criteria else [Pick, Tie]
        for kind in kinds:
            for place, content in self._records(self.path / kind.file_name):
                with errors_prefixed(f"{place}: "):
                    answer = _validated(kind, content)
                    _check_answer(answer, setup)
                    if answer.question in places:
                        raise UserError(f"this repeats the answer in {places[answer.question]}. Delete one.")
                places[answer.question] = place
                answers.append(answer)
        return answers

    def add_answer(self, answer: Answer) -> None:
        """Add a line to the answer's file, and return once the line is on disk."""
        file = self.path / answer.file_name
        lines = read_lines(file) if file.exists() else []
        write_text(file, "".join(f"{line}\n" for line in [*lines, answer.model_dump_json()]))
        sync_folder(self.path)

    def read_conversations(self) -> list[Conversation]:
        conversations = []
        for file in sorted(self.in_progress.glob("[!.]*.json")):
            content = read_json(file)
            with errors_prefixed(f"{file}: "):
                conversations.append(_validated(Conversation, content))
        return conversations

    def write_conversation(self, conversation: Conversation) -> None:
        # The file is named by a hash, because a rater's name may be any text.
        write_json(self.in_progress / f"{text_hash(conversation.rater)[:20]}.json", conversation.model_dump())

    def _records(self, file: Path) -> Iterator[tuple[str, Any]]:
        """Yield each JSON value of a file, with its place for error messages."""
        if file.exists():
            for line, content in json_values(read_lines(file), str(file), holds_records=lambda _: False):
                yield f"{file}, line {line}", content


def _validated(kind: type[Record], content: Any) -> Record:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, fault['loc'])) or 'the record'}: {fault['msg']}.") from error


def _check_answer(answer: Answer, setup: Setup) -> None:
    for system in answer.rated_systems:
        require_choice("the system", system, setup.systems)
    if isinstance(answer, GradedConversation) and answer.grades.keys() != set(setup.criterion_names):
        raise UserError(f"grades must hold {', '.join(setup.criterion_names)}, and nothing else.")
    if isinstance(answer, Comparison) and len(answer.rated_systems) < 2:
        raise UserError("the two replies must come from different systems.")
