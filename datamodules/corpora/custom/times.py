"""Ordering of messages by time, and division of a long chat at its pauses."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser

from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import id_of, number_of, shown
from datamodules.corpora.sources import Source
from retort_core.errors import UserError

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
# 202403010900 is a date, not a Unix time.
_DIGITS_OF_A_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d\d){2,3}")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(?:\d{4}|\d\d)(?!\d)")
# The GMT in GMT+2 is removed before parsing, because dateutil would read GMT+2 as two hours behind UTC.
_GMT_PREFIX = re.compile(r"\b(?:GMT|UTC)(?=[+-]\d)")
# A timestamp that lacks a year, such as "09:00" or "29 Feb 09:00", gets the year 4 AD. No real chat is that
# old, and 4 is a leap year, so 29 February is valid.
_NO_DATE = datetime(4, 1, 1)
_UNDATED_BEFORE = -6e10  # the Unix time of about 68 AD; any earlier time must have taken `_NO_DATE`'s year
# Plausible Unix times: 1973 to 2286. A number is read in the unit (s, ms, us or ns) that fits this range.
_FIRST_UNIX, _LAST_UNIX = 1e8, 1e10
_LONG_SILENCE = 6 * 3_600  # in seconds
_KEEP_ORDER_HINT = "Or set data.time_column=none to keep the file's order."


@dataclass
class TimeOrder:
    source: Source
    options: CustomOptions
    # The time zone's name, for each timestamp that has a name but no offset. Names such as CST are ambiguous.
    _zones: dict[str, str] = field(default_factory=dict)

    def apply(self, conversations: Iterable[Conversation], needs_responses: bool) -> Iterator[Conversation]:
        """Yield the conversations, sorted by time and divided at pauses.

        Once a conversation has timestamps, nothing more is yielded until the end of the file. The whole file
        is needed to infer the date format, and whether the newest message comes first.
        """
        waiting, untimed = list[Conversation](), 0
        for conversation in conversations:
            if waiting or _timed_messages(conversation):
                waiting.append(conversation)
            else:
                untimed += 1
                yield conversation
        if untimed and not waiting and (self.options.pause or self.options.requires_column("time_column")):
            raise UserError(
                f"data.{'pause' if self.options.pause else 'time_column'} is set, but no message of "
                f"{self.source} has a time. Set data.time_column to the field with the times."
            )
        day_first, ambiguous = self._day_first(waiting)
        is_one_chat = len(waiting) + untimed == 1 and needs_responses
        arranged = list(self._arranged(waiting, day_first, is_one_chat))
        if ambiguous and arranged != list(self._arranged(waiting, not day_first, is_one_chat)):
            raise self.source.error(
                ambiguous.line,
                f"the date {shown(ambiguous.place.time)} is ambiguous. No other date shows whether the day "
                "or the month comes first, and the order or division of the dialogues depends on that. Set "
                "data.day_first=true or false.",
            )
        yield from arranged

    def _day_first(self, conversations: Sequence[Conversation]) -> tuple[bool, Message | None]:
        """Return whether dates have the day first.

        If no date settles the question, also return the first message with an ambiguous date.
        """
        if self.options.day_first is not None:
            return self.options.day_first, None
        # The first message of each kind: day first (True), month first (False) or ambiguous (None).
        first_with: dict[bool | None, Message] = {}
        for message in (message for conversation in conversations for message in conversation.messages):
            if isinstance(time := message.place.time, str) and (date := _DAY_AND_MONTH.search(time)):
                first, second = int(date[1]), int(date[3])
                if first != second:
                    first_with.setdefault(first > 12 if max(first, second) > 12 else None, message)
        ambiguous = first_with.pop(None, None)
        if len(first_with) > 1:
            day, month = (self.source.at(first_with[order].line) for order in (True, False))
            month = month.removeprefix(f"{self.source}, ")
            raise UserError(
                f"{day} has the day first, and {month} has the month first. Write all dates in one format. "
                f"{_KEEP_ORDER_HINT}"
            )
        return True in first_with, None if first_with else ambiguous

    def _arranged(
        self, chats: list[Conversation], day_first: bool, is_one_chat: bool
    ) -> Iterator[Conversation]:
        """Sort and divide the chats. `is_one_chat` is true if the file is a corpus with only one chat."""
        timed = [[self._seconds(message, day_first) for message in _timed_messages(chat)] for chat in chats]
        steps = (step for chat in zip(chats, timed, strict=True) for step in self._consecutive_times(*chat))
        newest_first = sum((later < earlier) - (later > earlier) for earlier, later in steps) > 0
        pause = self.options.pause_seconds
        for chat, times in zip(chats, timed, strict=True):
            if all(time is None for time in times):
                yield chat
                continue
            messages, seconds = self._sorted(chat.messages, times, newest_first)
            if pause and not _FIRST_UNIX <= seconds[0] <= seconds[-1] < _LAST_UNIX:
                fault = f"data.pause needs dates or Unix times, not {shown(messages[0].place.time)}."
                raise self.source.error(messages[0].line, fault)
            silences = [later - earlier for earlier, later in pairwise(seconds)]
            if not pause and is_one_chat and not chat.has_id and max(silences, default=0) >= _LONG_SILENCE:
                advice = "Set data.pause to the silence that starts a new dialogue, as in data.pause=6h."
                raise UserError(f"{self.source} is one long chat. {advice}")
            starts = [index for index, silence in enumerate(silences, 1) if pause and silence >= pause]
            for start, stop in pairwise([0, *starts, len(messages)]):
                yield chat._replace(line=messages[start].line, messages=messages[start:stop])

    def _consecutive_times(
        self, chat: Conversation, times: list[float | None]
    ) -> Iterator[tuple[float, float]]:
        """Yield each pair of consecutive times whose order is certain.

        A zone name such as CST gives no definite UTC offset. So a pair is skipped if only one of its times
        has such a name, or if the two names differ.
        """
        known = (
            (time, self._zone(message))
            for message, time in zip(chat.messages, times, strict=False)
            if time is not None
        )
        for (earlier, zone), (later, next_zone) in pairwise(known):
            if zone == next_zone:
                yield earlier, later

    def _zone(self, message: Message) -> str | None:
        return self._zones.get(id_of(message.place.time)) if self._zones else None

    def _sorted(
        self, messages: list[Message], times: list[float | None], newest_first: bool
    ) -> tuple[list[Message], list[float]]:
        """Sort the messages by time, and return them with their times in seconds.

        A message without a time stays after the message before it. That is allowed only if the other messages
        are already in order.
        """
        known, seconds = [time for time in times if time is not None], list[float]()
        must_move, user_chose_column = known != sorted(known), self.options.requires_column("time_column")
        for message, time in zip(messages, times, strict=True):
            # A time without a date is not safe to sort by, because the chat may have passed midnight.
            if must_move and (time is None or (time < _UNDATED_BEFORE and not user_chose_column)):
                fault = "the times are not in the file's order, and this message has no full date."
                raise self.source.error(message.line, f"{fault} Add the date. {_KEEP_ORDER_HINT}")
            seconds.append((seconds[-1] if seconds else known[0]) if time is None else time)
        direction = -1 if newest_first and None not in times else 1
        order = sorted(range(len(messages))[::direction], key=seconds.__getitem__)
        zones = {
            self._zone(message) for message, time in zip(messages, times, strict=True) if time is not None
        }
        if len(zones) > 1 and order != list(range(len(messages))[::direction]):
            names = " and ".join(sorted(filter(None, zones)))
            raise self.source.error(
                next(filter(self._zone, messages)).line,
                f"the order of this dialogue depends on the time zone {names}, but a zone's name is "
                f"ambiguous. Write the offset, as in 09:00-05:00. {_KEEP_ORDER_HINT}",
            )
        return [messages[index] for index in order], sorted(seconds)

    def _seconds(self, message: Message, day_first: bool) -> float | None:
        """Return the message's Unix time. Other numbers, such as a spreadsheet's day count, are unchanged."""
        if not (text := id_of(message.place.time)):
            return None
        if (number := number_of(text)) is not None and not _DIGITS_OF_A_DATE.fullmatch(text):
            units = (number / unit for unit in (1, 1e3, 1e6, 1e9))
            return next((unix for unix in units if _FIRST_UNIX <= unix < _LAST_UNIX), number)

        def offset_of(zone: str | None, offset: int | None) -> int:
            if zone and offset is None:
                self._zones[text] = zone
            return offset or 0

        try:
            if _ISO.fullmatch(text):
                moment = parser.isoparse(text)
            else:
                # `dayfirst` must be off for 2024/03/04, or dateutil would read it as 3 April. Without
                # `tzinfos`, the meaning of a zone name would depend on the machine's time zone.
                swap = day_first and bool(_DAY_AND_MONTH.search(text))
                plain = _GMT_PREFIX.sub("", text[:100])
                moment = parser.parse(plain, default=_NO_DATE, dayfirst=swap, tzinfos=offset_of)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        except (ValueError, ArithmeticError) as error:
            fault = f"{shown(text)} is not a time that Retort can read. Write it like 2024-03-01 09:00."
            raise self.source.error(message.line, f"{fault} {_KEEP_ORDER_HINT}") from error


def _timed_messages(chat: Conversation) -> list[Message]:
    """Return the chat's messages if they should be ordered by time, and otherwise an empty list."""
    has_times = any(message.place.time not in (None, "") for message in chat.messages)
    return chat.messages if has_times and not (chat.is_tree or chat.is_pair) else []
