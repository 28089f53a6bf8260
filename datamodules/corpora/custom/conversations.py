"""Conversion of the conversations in a user's file to dialogues.

A conversation is a list of messages as the file gives them. A dialogue is cleaned, has one utterance per
turn, and says which turns are responses to train on. Grounding is text that the model reads before the
utterances, such as a persona or a document. A group is a set of dialogues that must stay in one split.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

from datamodules.corpora.custom.messages import Conversation, Message, fold_speaker, role_of
from datamodules.corpora.custom.options import ANY_SPEAKER, CustomOptions
from datamodules.corpora.custom.speakers import NAME, mark_responses
from datamodules.corpora.custom.trees import Branch, trees_of
from datamodules.corpora.custom.values import repaired
from datamodules.corpora.faults import check_turn_count, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError, suggestion
from retort_core.files import text_hash

_SPEAKERS_SHOWN = 10
# EmpatheticDialogues writes a comma as _comma_, and the Ubuntu corpus ends utterances and turns with __eou__
# and __eot__. An identifier such as is_comma_separated does not match.
_STRAY_MARKER = re.compile(r"_comma_(?![a-z])|__eo[ut]__")
_END_MARKERS = re.compile(r"__eo[ut]__")
_text, _speaker_and_role, _role_and_learnt = (
    attrgetter("text"),
    attrgetter("speaker", "role"),
    attrgetter("role", "can_be_response"),
)
# Intern equal values to save memory. Greetings recur, and context-response pairs repeat earlier utterances.
_intern_text, _intern_turns = lru_cache(4096)(str), lru_cache(4096)(tuple)


def plain_dialogues(lines: Iterable[tuple[str, ...]], language: str) -> list[Dialogue] | None:
    """Convert each line's turns to a dialogue, as `DialogueMaker` would, but several times as fast.

    Return None if a line has speaker names, markers or NULs, which need `DialogueMaker`.
    """
    dialogues = []
    for turns in lines:
        text = " ".join(turns)
        has_names = (":" in text or "：" in text) and all(map(NAME.match, turns))
        if has_names or "\0" in text or ("_" in text and ("_comma_" in text or "__eo" in text)):
            return None
        dialogues.append(Dialogue({language: (_intern_text(turns[0]), *turns[1:])}))
    return dialogues


class DialogueMaker:
    """A converter of conversations to dialogues, which collects the faulty lines to warn about."""

    def __init__(self, source: Source, options: CustomOptions) -> None:
        self.source, self.options = source, options
        self.respond_as = None if options.respond_as is None else fold_speaker(options.respond_as)
        self._speakers: set[tuple[str | None, str | None]] = set()  # (speaker, role)
        self._empty: set[int] = set()  # line numbers
        self._repaired: set[int] = set()  # line numbers
        # Counts of the reply trees, and of the branches whose oldest messages were dropped.
        self.trees = self.cut_branches = 0

    def dialogues(self, conversations: Iterable[Conversation]) -> Iterator[Dialogue]:
        incomplete_pairs, unanswered = [], []
        for conversation in conversations:
            for messages, branches in self.branches(conversation):
                group = _group(conversation, messages)
                dialogues = [self._dialogue(branch, group) for branch in branches]
                answered = tuple(filter(_has_response, dialogues))
                if not answered and conversation.is_pair:
                    incomplete_pairs.append(conversation.line)
                    continue
                if not answered:
                    unanswered.append(messages[0].line if messages else conversation.line)
                if conversation.rejected and not conversation.is_tree:
                    yield from self._preference_pairs(dialogues[0], conversation)
                elif not conversation.is_tree:
                    yield from filter(len, dialogues)
                elif answered:
                    self.trees += 1
                    self.cut_branches += sum(branch.is_cut for branch in branches)
                    yield from answered
        self._check_responder()
        warn_about_lines(self.source, incomplete_pairs, "pairs with no context or no response were left out.")
        warn_about_lines(
            self.source, self._empty - set(incomplete_pairs), "messages with no text were left out."
        )
        warn_about_lines(self.source, unanswered, "no turn of these dialogues can be a response.")
        warn_about_lines(
            self.source, self._repaired, "a NUL or an incomplete Unicode character was removed from the text."
        )

    def branches(self, conversation: Conversation) -> Iterator[tuple[list[Message], list[Branch]]]:
        """Yield each tree's messages and branches. A plain conversation is one tree with one branch."""
        if conversation.grounding:
            conversation = conversation._replace(
                grounding=self._repair(conversation.grounding, conversation.line)
            )
        if conversation.is_tree:
            may_be_chat = bool(self.options.pause) or not conversation.is_whole_file
            for messages, branches in trees_of(conversation, self.source, may_be_chat):
                self._tidy(messages)
                yield messages, list(branches)
            return
        self._tidy(conversation.messages)
        turns = _merged(conversation.messages)
        grounding = conversation.grounding or (turns[0].place.grounding if turns else "")
        while turns and turns[0].role == "system":
            grounding = f"{grounding} {turns.pop(0).text}".lstrip()
        advice = " To divide a long chat at its pauses, set data.pause, such as 6h."
        check_turn_count(len(turns), self.source, conversation.line, advice)
        yield turns, [Branch(grounding, turns)]

    def _preference_pairs(self, dialogue: Dialogue, conversation: Conversation) -> Iterator[Dialogue]:
        """Yield a copy of the dialogue for each of the conversation's rejected replies."""
        labels = conversation.labels or {}
        # A model reads only the response's act and emotion, so those are repeated for the earlier turns.
        acts, emotions = (
            (labels[kind],) * len(dialogue) if kind in labels else None for kind in ("act", "emotion")
        )
        dialogue = replace(dialogue, topic=labels.get("topic"), acts=acts, emotions=emotions)
        for reply in conversation.rejected:
            self._clean(reply)
            yield replace(dialogue, rejected=reply.text)

    def _clean(self, message: Message) -> None:
        message.text = self._repair(message.text, message.line)
        if "_" in message.text and self.options.markers != "keep":
            message.text = self._without_markers(message)
        message.text = message.text.strip()

    def _tidy(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._clean(message)
            if grounding := message.place.grounding:
                message.place = message.place._replace(grounding=self._repair(grounding, message.line))
            if not message.text:
                self._empty.add(message.line)
            elif self.respond_as not in (None, ANY_SPEAKER):
                if not (message.speaker or message.role):
                    fault = "data.respond_as is set, but this message names no speaker."
                    raise self.source.error(message.line, fault)
                self._speakers.add((message.speaker, message.role))
        mark_responses(messages, self.respond_as)

    def _repair(self, text: str, line: int) -> str:
        if len(repaired_text := repaired(text)) < len(text):
            self._repaired.add(line)
        return repaired_text

    def _without_markers(self, message: Message) -> str:
        if self.options.markers == "clean":
            parts = _END_MARKERS.split(message.text.replace("_comma_", ","))
            return " ".join(filter(None, map(str.strip, parts)))
        if marker := _STRAY_MARKER.search(message.text):
            raise UserError(
                f"{self.source.at(message.line)}: the text contains the marker {marker[0]}, which the model "
                "would learn as a word. If the marker ends a turn, set data.separator to it. Otherwise set "
                "data.markers=clean to remove such markers, or data.markers=keep to keep them."
            )
        return message.text

    def _dialogue(self, branch: Branch, group: str | None) -> Dialogue:
        grounding, turns, first_new, _ = branch  # turns before `first_new` are in an earlier branch too
        earliest = 0 if grounding else 1
        start = max(earliest, first_new)
        if start == 0 and turns and not self._answers_grounding(turns):
            start = 1
        responses = tuple([index for index in range(start, len(turns)) if turns[index].can_be_response])
        return Dialogue(
            {self.options.language: tuple(map(_intern_text, map(_text, turns)))},
            response_turns=None if len(responses) == len(turns) - earliest else _intern_turns(responses),
            roles=_roles(tuple(map(_speaker_and_role, turns))),
            grounding=grounding or None,
            group=group,
        )

    def _answers_grounding(self, turns: Sequence[Message]) -> bool:
        """Return whether the first turn is a response to the grounding.

        That is so if `data.respond_as` names a speaker, if the turn is the assistant's, or if it is the only
        turn and is not the user's.
        """
        names_speaker = self.respond_as not in (None, ANY_SPEAKER)
        return names_speaker or turns[0].role == "assistant" or (len(turns) == 1 and turns[0].role != "user")

    def _check_responder(self) -> None:
        """Raise UserError if `data.respond_as` names nobody who can respond in the file."""
        if self.respond_as is None or not self._speakers:
            return
        responders = [
            speaker
            for speaker in self._speakers
            if speaker[1] not in ("tool", "system") or speaker[0] == "system"
        ]
        names, role = sorted({name for name, _ in responders if name}), role_of(self.respond_as)
        if self.respond_as not in names and not (
            role and any(role == known_role for _, known_role in responders)
        ):
            raise UserError(
                f"data.respond_as is {self.options.respond_as}, but the speakers who can respond in "
                f"{self.source} are {', '.join(names[:_SPEAKERS_SHOWN])}.{suggestion(self.respond_as, names)}"
            )


def _group(conversation: Conversation, messages: Sequence[Message]) -> str | None:
    """Return the conversation's group from the file. A tree without one gets a hash of its text."""
    if group := conversation.group or (messages and messages[0].group):
        return _intern_text(group)
    return (
        f"tree {text_hash(chr(10).join(sorted(map(_text, messages))))[:16]}" if conversation.is_tree else None
    )


def _has_response(dialogue: Dialogue) -> bool:
    return dialogue.response_turns != () and len(dialogue) + dialogue.grounded > 1


@lru_cache(maxsize=4096)
def _roles(speakers: tuple[tuple[str | None, str | None], ...]) -> tuple[str, ...] | None:
    """Return each turn's role, or None if one is unknown.

    If a speaker with the role `user` has a name, the name replaces the role. Two users can then be told
    apart, and one can respond to the other.
    """
    roles = [
        name if role == "user" and name and not role_of(name) else role or name for name, role in speakers
    ]
    return tuple(filter(None, roles)) if all(roles) else None


def _merged(messages: Sequence[Message]) -> list[Message]:
    """Join each speaker's consecutive messages into one turn, and drop the messages that have no text."""
    turns: list[Message] = []
    runs: dict[int, list[str]] = {}
    last = None
    for message in messages:
        if not message.text:
            continue
        if (
            message.speaker
            and last
            and message.speaker == last.speaker
            and _role_and_learnt(message) == _role_and_learnt(last)
        ):
            runs.setdefault(len(turns) - 1, [last.text]).append(message.text)
        else:
            turns.append(last := message)
    for index, texts in runs.items():
        turns[index].text = " ".join(texts)
    return turns
