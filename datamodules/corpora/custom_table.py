"""A user's CSV or TSV file, with one row per utterance or per context-response pair."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

from datamodules.corpora.conversations import Conversation, Message, pair
from datamodules.corpora.custom_options import CustomOptions
from datamodules.corpora.eou import split_context
from datamodules.corpora.sources import Source
from retort_core.errors import UserError
from retort_core.tables import MissingColumns, Row, find_header, parse_table


def has_header(lines: Sequence[str], options: CustomOptions) -> bool:
    layouts = [
        [options.dialogue_column, options.text_column],
        [options.context_column, options.response_column],
    ]
    try:
        find_header(lines, "", layouts)
    except MissingColumns:
        return False
    return True


def read_conversations(source: Source, options: CustomOptions) -> Iterator[Conversation]:
    defaults = CustomOptions()
    by_utterance = [options.dialogue_column, options.text_column]
    # These two may be absent, unless the user's settings count on them.
    if options.respond_as is not None or options.speaker_column != defaults.speaker_column:
        by_utterance.append(options.speaker_column)
    if options.turn_column != defaults.turn_column:
        by_utterance.append(options.turn_column)
    by_pair = [options.context_column, options.response_column]
    pairs_named = by_pair != [defaults.context_column, defaults.response_column]
    layouts = [by_pair] if pairs_named else [by_utterance, by_pair]

    optional = [options.speaker_column, options.turn_column, *filter(None, [options.persona_key])]
    rows = parse_table(list(source.lines()), str(source), layouts, optional)
    try:
        first = next(rows, None)
    except MissingColumns as error:
        raise UserError(
            f"{error} Name your columns with data.dialogue_column, data.text_column and data.speaker_column, "
            "or with data.context_column and data.response_column."
        ) from error
    if first is None:
        return
    if all(column in first.cells for column in by_pair):
        for row in chain([first], rows):
            context, response = (row.cells[column] for column in by_pair)
            yield pair(row.line, split_context(context), response).with_persona(_persona(row, options))
    else:
        yield from group_utterances(chain([first], rows), source, options)


def group_utterances(rows: Iterable[Row], source: Source, options: CustomOptions) -> Iterator[Conversation]:
    """One conversation per dialogue id, wherever its rows are, in turn order or else in the rows' order."""
    groups: dict[str, list[tuple[float, Message]]] = {}
    personas: dict[str, str] = {}
    for row in rows:
        dialogue_id = row.cells[options.dialogue_column]
        if not dialogue_id:
            raise UserError(f"{source}, line {row.line}: the {options.dialogue_column} cell is empty.")
        if persona := _persona(row, options):
            personas.setdefault(dialogue_id, persona)
        speaker = sys.intern(row.cells.get(options.speaker_column, ""))
        message = Message(row.line, row.cells[options.text_column], speaker)
        groups.setdefault(dialogue_id, []).append((_turn(row, source, options.turn_column), message))
    for dialogue_id in list(groups):
        turns = groups.pop(dialogue_id)
        # Equal numbers in a row are one exchange; apart, they suggest two dialogues under one id.
        seen = {turns[0][0]}
        for (previous, _), (turn, message) in pairwise(turns):
            if turn != previous and turn in seen:
                raise UserError(
                    f"{source}, line {message.line}: dialogue {dialogue_id} already has a turn {turn:g}."
                )
            seen.add(turn)
        ordered = [message for _, message in sorted(turns, key=lambda entry: entry[0])]
        yield Conversation(turns[0][1].line, ordered).with_persona(personas.get(dialogue_id, ""))


def _persona(row: Row, options: CustomOptions) -> str:
    return row.cells.get(options.persona_key, "") if options.persona_key else ""


def _turn(row: Row, source: Source, column: str) -> float:
    if column not in row.cells:
        return 0.0
    try:
        turn = float(row.cells[column].replace(",", "."))
    except ValueError:
        turn = math.nan
    if not math.isfinite(turn):
        raise UserError(
            f"{source}, line {row.line}: the {column} cell must be a number that orders the dialogue, "
            f"not {row.cells[column][:40]!r}. Mend it, or rename the column to keep the rows' order."
        )
    return turn
