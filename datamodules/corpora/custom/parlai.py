"""Reader for the ParlAI and ConvAI2 text formats, in which a line has an utterance and its answer."""

import re
from collections.abc import Iterator

from datamodules.corpora.custom.messages import Conversation, make_message
from datamodules.corpora.sources import Source

_NUMBERED = re.compile(r"\s*(\d+)\s([^\t]*)\t?([^\t]*)")
_RESPONDER_PERSONA, _PARTNER_PERSONA = "your persona:", "partner's persona:"
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "__PIPE__": "|"}


def read_episodes(source: Source, is_numbered: bool, offset: int = 0) -> Iterator[Conversation]:
    """Yield the conversations of a ConvAI2 file (`is_numbered`) or a ParlAI file.

    ConvAI2 numbers each dialogue's lines from 1. ParlAI has tab-separated `key:value` fields. `offset` is
    added to each message's line number in the file, so that several files can be numbered as one.
    """
    episode, is_done = list[tuple[int, str, str]](), False
    for line, text in source.nonblank_lines():
        starts_episode = is_done
        if is_numbered:
            if not (numbered := _NUMBERED.match(text)):
                raise source.error(line, "with data.format=convai2, each line must start with a number.")
            starts_episode, utterance, answer = numbered[1] == "1", numbered[2], numbered[3]
        else:
            fields = dict(part.strip().split(":", 1) for part in text.split("\t") if ":" in part)
            if fields.keys().isdisjoint(["text", "labels", "eval_labels"]):
                raise source.error(line, "with data.format=parlai, each line needs a text: or labels: field.")
            utterance, answer = fields.get("text", ""), fields.get("labels", fields.get("eval_labels", ""))
            answer = answer.split("|")[0]
            is_done = fields.get("episode_done", "").strip().lower() in ("true", "1")
        if starts_episode and episode:
            yield _conversation(episode)
            episode = []
        episode.append((offset + line, _unescaped(utterance), _unescaped(answer)))
    if episode:
        yield _conversation(episode)


def _conversation(episode: list[tuple[int, str, str]]) -> Conversation:
    """Convert an episode's (line number, utterance, answer) triples, keeping the responder's persona."""
    persona, messages = [], []
    for line, utterance, answer in episode:
        parts = utterance.split("\n")
        persona += [
            part[len(_RESPONDER_PERSONA) :].strip() for part in parts if part.startswith(_RESPONDER_PERSONA)
        ]
        utterance = "\n".join(
            part for part in parts if not part.startswith((_RESPONDER_PERSONA, _PARTNER_PERSONA))
        )
        messages += [make_message(line, utterance, "user"), make_message(line, answer, "assistant")]
    messages = [message for message in messages if message.text.strip() not in ("", "__SILENCE__")]
    return Conversation(episode[0][0], messages, " ".join(persona))


def _unescaped(text: str) -> str:
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text
