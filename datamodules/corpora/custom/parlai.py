"""ParlAI's two text formats, in which a line holds an utterance and its answer."""

import re
from collections.abc import Iterator

from datamodules.corpora.custom.messages import Conversation, spoken
from datamodules.corpora.sources import Source

_NUMBERED = re.compile(r"\s*(\d+)\s([^\t]*)\t?([^\t]*)")
_OWN_PERSONA, _OTHER_PERSONA = "your persona:", "partner's persona:"
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "__PIPE__": "|"}


def read_episodes(source: Source, is_numbered: bool, offset: int = 0) -> Iterator[Conversation]:
    """ConvAI2 numbers each dialogue's lines from 1. Otherwise they have `key:value` fields between tabs.

    `offset` is added to the line numbers of the messages.
    """
    episode, is_done = list[tuple[int, str, str]](), False
    for line, text in source.filled_lines():
        starts = is_done
        if is_numbered:
            if not (numbered := _NUMBERED.match(text)):
                raise source.error(line, "with data.format=convai2, each line starts with a number.")
            starts, said, answer = numbered[1] == "1", numbered[2], numbered[3]
        else:
            fields = dict(part.strip().split(":", 1) for part in text.split("\t") if ":" in part)
            if fields.keys().isdisjoint(["text", "labels", "eval_labels"]):
                raise source.error(line, "with data.format=parlai, each line has text: or labels:.")
            said, answer = fields.get("text", ""), fields.get("labels", fields.get("eval_labels", ""))
            answer = answer.split("|")[0]
            is_done = fields.get("episode_done", "").strip().lower() in ("true", "1")
        if starts and episode:
            yield _conversation(episode)
            episode = []
        episode.append((offset + line, _unescaped(said), _unescaped(answer)))
    if episode:
        yield _conversation(episode)


def _conversation(episode: list[tuple[int, str, str]]) -> Conversation:
    persona, messages = [], []
    for line, said, answer in episode:
        parts = said.split("\n")
        persona += [part[len(_OWN_PERSONA) :].strip() for part in parts if part.startswith(_OWN_PERSONA)]
        said = "\n".join(part for part in parts if not part.startswith((_OWN_PERSONA, _OTHER_PERSONA)))
        messages += [spoken(line, said, "user"), spoken(line, answer, "assistant")]
    messages = [message for message in messages if message.text.strip() not in ("", "__SILENCE__")]
    return Conversation(episode[0][0], messages, " ".join(persona))


def _unescaped(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text
