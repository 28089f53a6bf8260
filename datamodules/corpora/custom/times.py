"""Puts messages in the order of their times, and divides a chat at its pauses."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise

from dateutil import parser

from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.custom.options import CustomOptions
from datamodules.corpora.custom.values import id_of, number_of, shown
from datamodules.corpora.sources import Source
from retort_core.errors import UserError

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-])(\d\d?)\2(?:\d{4}|\d\d)(?!\d)")
_NO_DATE = datetime(4, 1, 1)  # a leap year that no chat has
_UNDATED = -6e10  # seconds; only such a time is earlier
_UNIX_SECONDS = (1e8, 1e10)  # 1973 to 2286, so the size of a number says its unit
_LONG_SILENCE = 6 * 3_600
_KEEP_ORDER = "data.time_column=none keeps the file's order."

Times = list[float | None]


def in_time_order(
    conversations: Iterable[Conversation], source: Source, options: CustomOptions, needs_responses: bool
) -> Iterator[Conversation]:
    """From the first one with a time on, they wait for the whole file, which settles what they cannot."""
    waiting: list[Conversation] = []
    count = 0
    for conversation in conversations:
        count += 1
        if waiting or _is_timed(conversation):
            waiting.append(conversation)
        else:
            yield conversation
    if not waiting:
        if count and (options.pause or options.names_column("time_column")):
            key = "pause" if options.pause else "time_column"
            raise UserError(
                f"data.{key} is set, but no message of {source} has a time to order it by. "
                "Name the field that holds it with data.time_column."
            )
        return
    day_firsts, doubtful = _day_firsts(waiting, source, options)
    is_alone = count == 1 and needs_responses
    first, *other = (_arranged(waiting, source, options, reading, is_alone) for reading in day_firsts)
    if doubtful and other != [first]:
        raise UserError(
            f"{source.at(doubtful.line)}: the date {shown(doubtful.place.time)} is ambiguous. No other date "
            "says whether the day or the month comes first, and the dialogues depend on it. Set "
            "data.day_first=true or data.day_first=false."
        )
    yield from first


def _is_timed(conversation: Conversation) -> bool:
    is_ordered = conversation.is_tree or conversation.is_pair
    return not is_ordered and any(said.place.time not in (None, "") for said in conversation.messages)


def _day_firsts(
    conversations: Sequence[Conversation], source: Source, options: CustomOptions
) -> tuple[list[bool], Message | None]:
    """The readings that the file's dates allow. If both, also the first date that they read differently."""
    if options.day_first is not None:
        return [options.day_first], None
    proofs: dict[bool, Message] = {}
    doubtful = None
    for message in (message for conversation in conversations for message in conversation.messages):
        if isinstance(time := message.place.time, str) and (date := _DAY_AND_MONTH.search(time)):
            first, second = int(date[1]), int(date[3])
            if max(first, second) > 12:
                proofs.setdefault(first > 12, message)
            elif first != second:
                doubtful = doubtful or message
    if len(proofs) > 1:
        raise UserError(
            f"{source.at(proofs[True].line)} has the day first, and {source.unit} {proofs[False].line} has "
            f"the month first. Write the dates in one way; {_KEEP_ORDER}"
        )
    return ([False, True], doubtful) if doubtful and not proofs else (list(proofs) or [False], None)


def _arranged(
    conversations: Sequence[Conversation],
    source: Source,
    options: CustomOptions,
    day_first: bool,
    is_alone: bool,
) -> list[Conversation]:
    timed = [
        [_seconds(message, source, day_first) for message in chat.messages] if _is_timed(chat) else []
        for chat in conversations
    ]
    steps = (step for times in timed for step in pairwise(time for time in times if time is not None))
    newest_first = sum((later < earlier) - (later > earlier) for earlier, later in steps) > 0
    arranged = []
    for chat, times in zip(conversations, timed, strict=True):
        if not any(time is not None for time in times):
            arranged.append(chat)
            continue
        messages, seconds = _sorted(chat.messages, times, newest_first, source, options)
        if options.pause and not (seconds[0] >= _UNIX_SECONDS[0] and seconds[-1] < _UNIX_SECONDS[1]):
            raise UserError(
                f"{source.at(messages[0].line)}: data.pause needs dates or Unix times, not "
                f"{shown(messages[0].place.time)}."
            )
        pause = options.pause_seconds or _LONG_SILENCE
        starts = [at for at, (earlier, later) in enumerate(pairwise(seconds), 1) if later - earlier >= pause]
        if not options.pause:
            if starts and is_alone and not chat.has_id:
                raise UserError(
                    f"{source} is one long chat. Say how long a silence starts a new dialogue, as in "
                    "data.pause=6h."
                )
            starts = []
        arranged += [
            chat._replace(line=messages[start].line, messages=messages[start:stop])
            for start, stop in pairwise([0, *starts, len(messages)])
        ]
    return arranged


def _sorted(
    messages: Sequence[Message], times: Times, newest_first: bool, source: Source, options: CustomOptions
) -> tuple[list[Message], list[float]]:
    """A message with no time stays behind the one before it, as long as nothing else has to move."""
    known = [time for time in times if time is not None]
    if known != sorted(known):
        is_named = options.names_column("time_column")
        for message, time in zip(messages, times, strict=True):
            if time is None or (time < _UNDATED and not is_named):  # a bare time may have passed midnight
                raise UserError(
                    f"{source.at(message.line)}: the times are not in the file's order, and this message "
                    f"has no full date to place it by. Give it one; {_KEEP_ORDER}"
                )
    seconds: list[float] = []
    for time in times:
        seconds.append((seconds[-1] if seconds else known[0]) if time is None else time)
    direction = -1 if newest_first and None not in times else 1
    order = sorted(range(len(messages))[::direction], key=seconds.__getitem__)
    return [messages[at] for at in order], [seconds[at] for at in order]


def _seconds(message: Message, source: Source, day_first: bool) -> float | None:
    """Unix time. A number that is none, such as a spreadsheet's count of days, stays as it is."""
    time = message.place.time
    if not (text := id_of(time)):
        return None
    if (number := number_of(text)) is not None:
        units = (number / unit for unit in (1, 1e3, 1e6, 1e9))
        return next((unix for unix in units if _UNIX_SECONDS[0] <= unix < _UNIX_SECONDS[1]), number)
    try:
        if _ISO.fullmatch(text):
            moment = parser.isoparse(text)
        else:
            # dateutil would swap the day and month of 2024/03/04, and take zone names from the machine.
            swap = day_first and bool(_DAY_AND_MONTH.search(text))
            moment = parser.parse(text[:100], default=_NO_DATE, dayfirst=swap, tzinfos=lambda _, at: at or 0)
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, ArithmeticError) as error:
        raise UserError(
            f"{source.at(message.line)}: {shown(time)} is not a time. Mend it; {_KEEP_ORDER}"
        ) from error
