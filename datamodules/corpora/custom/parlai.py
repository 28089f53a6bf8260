"""ParlAI's two text formats, in which a line holds an utterance and its answer."""

import re
from collections.abc import Iterable, Iterator

from datamodules.corpora.custom.messages import Conversation, Message, spoken
from datamodules.corpora.sources import Source
from retort_core.errors import UserError

_NUMBERED = re.compile(r"\s*(\d+)\s(.*)")
_FIELD = re.compile(r"(\w+):(.*)")
_OWN_PERSONA, _OTHER_PERSONA = "your persona:", "partner's persona:"
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "__PIPE__": "|"}

Exchange = tuple[int, str, str]  # the line, what is said, and the answer


def read_convai2(source: Source) -> Iterator[Conversation]:
    """Lines are numbered from 1 in each dialogue."""
    episode: list[Exchange] = []
    for line, text in source.filled_lines():
        if not (numbered := _NUMBERED.fullmatch(text)):
            raise UserError(f"{source.at(line)}: with data.format=convai2, each line starts with a number.")
        if numbered[1] == "1" and episode:
            yield _conversation(episode)
            episode = []
        said, answer = f"{numbered[2]}\t".split("\t")[:2]
        episode.append((line, said, answer))
    if episode:
        yield _conversation(episode)


def read_parlai(source: Source) -> Iterator[Conversation]:
    """Tabs divide `key:value` fields, and `episode_done` ends a dialogue."""
    episode: list[Exchange] = []
    for line, text in source.filled_lines():
        fields = {
            field[1]: field[2] for part in text.split("\t") if (field := _FIELD.fullmatch(part.strip()))
        }
        answers = fields.get("labels", fields.get("eval_labels"))
        if "text" not in fields and answers is None:
            raise UserError(f"{source.at(line)}: with data.format=parlai, each line has text: or labels:.")
        episode.append((line, fields.get("text", ""), (answers or "").split("|")[0]))
        if fields.get("episode_done", "").strip().lower() in ("true", "1"):
            yield _conversation(episode)
            episode = []
    if episode:
        yield _conversation(episode)


def _conversation(episode: list[Exchange]) -> Conversation:
    persona, messages = [], []
    for line, said, answer in episode:
        parts = _unescaped(said).split("\n")
        persona += [part[len(_OWN_PERSONA) :].strip() for part in parts if part.startswith(_OWN_PERSONA)]
        said = "\n".join(part for part in parts if not part.startswith((_OWN_PERSONA, _OTHER_PERSONA)))
        messages += _spoken(line, [("user", said), ("assistant", _unescaped(answer))])
    return Conversation(episode[0][0], messages, " ".join(persona))


def _spoken(line: int, turns: Iterable[tuple[str, str]]) -> list[Message]:
    return [spoken(line, text, speaker) for speaker, text in turns if text.strip() not in ("", "__SILENCE__")]


def _unescaped(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text
