"""The text of runs' conversations, grouped by opening, for the HTML report and for rating sheets.

An opening is the turns that every system was given to continue. An entry is one system, such as a model with
kNN retrieval, with all of its seeds. A setup is the openings, the number of turns and the partner.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from evaluation.conversations.conversation import Conversation, read_conversations
from retort.reports.display import spaced_positions
from retort.reports.entries import Entry, ScoredRun
from retort.run.folder import PEOPLE, RunFolder
from retort_core.errors import UserError

_BYTES_PER_SECTION = 1_000_000  # the size limit of one setup's transcripts in a page
_MARKUP_BYTES = 45  # roughly what a page adds to each message or score


@dataclass(frozen=True)
class Transcript:
    """One entry's conversation, with its scores by the metrics' names."""

    label: str
    conversation: Conversation
    scores: dict[str, float]

    @property
    def bytes_in_page(self) -> int:
        messages = self.conversation.messages
        text_bytes = sum(len(message["content"].encode()) for message in messages)
        return text_bytes + _MARKUP_BYTES * (len(messages) + len(self.scores))


def transcripts_by_opening(
    entries: Sequence[Entry],
    folder_of: Callable[[ScoredRun], RunFolder] = lambda run: RunFolder(run.path),
    with_people: bool = True,
) -> list[list[Transcript]]:
    """Return each opening's transcripts, in the order of the entries.

    Args:
        entries: Entries whose conversations have the same setup. Each gives those of its lowest seed.
        folder_of: A function that returns a run's folder.
        with_people: Whether to add the corpus's own continuation, last, to each opening that has one.
    """
    folders = [folder_of(entry.distinct_runs[0]) for entry in entries]
    columns = list(map(_read_transcripts, entries, folders))
    ids = [transcript.conversation.id for transcript in columns[0]]
    for entry, folder, column in zip(entries, folders, columns, strict=True):
        # The scores are matched with the conversations by position, so an edited file would get wrong ones.
        is_complete = len(column) == entry.conversations[0].setup.count
        if not is_complete or [transcript.conversation.id for transcript in column] != ids:
            path = folder.conversations(entry.system)
            raise UserError(f"{path} no longer holds the {entry.task} conversations that were scored.")
    by_id = {name: list(transcripts) for name, *transcripts in zip(ids, *columns, strict=True)}
    if with_people and (path := folders[0].conversations(PEOPLE)).is_file():
        for conversation in read_conversations(path):
            if conversation.task == entries[0].task and conversation.id in by_id:
                by_id[conversation.id].append(Transcript(PEOPLE, conversation, {}))
    return list(by_id.values())


def _read_transcripts(entry: Entry, folder: RunFolder) -> list[Transcript]:
    every_task = read_conversations(folder.conversations(entry.system))
    of_task = [conversation for conversation in every_task if conversation.task == entry.task]
    transcripts = [Transcript(entry.label, conversation, {}) for conversation in of_task]
    for name, values in entry.conversations[0].values.items():
        for transcript, value in zip(transcripts, values, strict=False):
            if value is not None:
                transcript.scores[name] = value
    return transcripts


def sample_for_page(openings: Sequence[list[Transcript]], most: int) -> list[list[Transcript]]:
    """Return evenly spaced openings: at least one, at most `most`, and few enough to keep a page small."""
    total_bytes = sum(transcript.bytes_in_page for transcripts in openings for transcript in transcripts)
    fitting = max(1, len(openings) * _BYTES_PER_SECTION // total_bytes)
    return [openings[position] for position in spaced_positions(len(openings), min(most, fitting))]
