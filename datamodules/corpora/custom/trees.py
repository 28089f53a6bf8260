"""Reply trees, in which each message answers its parent."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.faults import MAX_TURNS, warn_about_lines
from datamodules.corpora.sources import Source

# Every branch repeats the messages above it, so without a limit a deep tree would take quadratic memory.
MAX_SHARED_TURNS = 100
_NO_PARENT = frozenset(["", "0", "-1", "null", "none", "nan", "na", "n/a"])
_REDDIT_PREFIX = re.compile("^t[13]_")  # Reddit adds this prefix in the parent field, but not in the id field
_KEEP_ORDER = "Set data.parent_column=none to read the messages in order, as a chat."


class Branch(NamedTuple):
    """One path down a reply tree, which becomes one dialogue."""

    grounding: str  # text that the model reads before the messages, such as a system prompt
    messages: list[Message]
    first_new: int = 0  # the messages before this one are also in an earlier branch
    is_cut: bool = False  # whether older messages were left out


def marked_as_tree(conversation: Conversation) -> Conversation:
    """Return the conversation, with `is_tree` set if any message names a parent."""
    parents = {message.place.parent for message in conversation.messages} - {""}
    ids = {message.place.id for message in conversation.messages} if parents else ()
    has_parents = any(name in ids or name.lower() not in _NO_PARENT for name in parents)
    return conversation._replace(is_tree=True) if has_parents else conversation


def trees_of(
    conversation: Conversation, source: Source, may_be_chat: bool
) -> Iterator[tuple[list[Message], Iterator[Branch]]]:
    """Yield each tree's messages, and a lazy iterator of its branches.

    The caller may change the messages before it reads the branches. Messages with the same dialogue id count
    as one tree, even with several roots. In a file without dialogue ids, each root and each missing parent
    starts a tree.

    With `may_be_chat`, raise UserError if most messages have no parent and no reply, as in a flat chat.
    """
    messages = conversation.messages
    children, roots = _links(messages, source)
    isolated = [index for group in roots.values() for index in group if index not in children]
    if may_be_chat and 2 * len(isolated) > len(messages):
        fault = "most of these messages have no parent and no reply, so they do not form a reply tree."
        raise source.error(messages[isolated[0]].line, f"{fault} {_KEEP_ORDER}")
    unreached = set(range(len(messages)))
    for group in roots.values() if conversation.is_whole_file else [list(chain(*roots.values()))]:
        members = list(group)
        for index in members:  # breadth-first search: the list grows during the loop
            members += children.get(index, ())
        unreached.difference_update(members)
        yield [messages[index] for index in members], _branches(conversation, children, group)
    if unreached:
        raise source.error(messages[min(unreached)].line, "this message's chain of parents forms a cycle.")


def _links(
    messages: Sequence[Message], source: Source
) -> tuple[dict[int, list[int]], dict[object, list[int]]]:
    """Return the indices of each message's replies, and of each tree's roots.

    Messages with the same missing parent are roots of the same tree.
    """
    index_of: dict[str, int] = {}
    for index, message in enumerate(messages):
        if not (message_id := message.place.id):
            raise source.error(message.line, f"this message has no id. {_KEEP_ORDER}")
        if message_id in index_of and messages[index_of[message_id]].place is not message.place:
            raise source.error(message.line, f"an earlier message has the id {message_id[:50]} too.")
        index_of[message_id] = index
    children, roots, orphans = defaultdict(list), defaultdict[object, list[int]](list), []
    for index, message in enumerate(messages):
        parent_id = parent if (parent := message.place.parent) in index_of else _REDDIT_PREFIX.sub("", parent)
        if index and messages[index - 1].place is message.place:  # one record's text and tool call
            children[index - 1].append(index)
        elif parent_id in index_of and parent_id != message.place.id:
            children[index_of[parent_id]].append(index)
        elif parent_id == message.place.id or parent_id.lower() in _NO_PARENT:
            roots[index].append(index)
        else:
            roots[parent_id].append(index)
            orphans.append(message.line)
    if orphans and not children:
        fault = (
            "no message has the id of this message's parent. Set data.id_column to the field with the ids."
        )
        raise source.error(orphans[0], f"{fault} {_KEEP_ORDER}")
    warn_about_lines(source, orphans, "the parent is not in the file, so these messages are only context.")
    return children, roots


def _branches(tree: Conversation, children: dict[int, list[int]], roots: list[int]) -> Iterator[Branch]:
    """Yield paths down the tree. A message that several paths share is new only in the first of them."""
    starts = deque((index, tree.messages[index].place.grounding or tree.grounding) for index in roots)
    while starts:
        root, grounding = starts.popleft()
        pending, path, first_new = [(root, 0)], list[Message](), 0
        while pending:
            index, depth = pending.pop()
            message, replies = tree.messages[index], children.get(index, [])
            del path[depth:]
            first_new = min(first_new, depth)
            if not depth and (message.role == "system" or not message.text):
                starts += [(reply, f"{grounding} {message.text}".strip()) for reply in replies]
            elif not message.text:  # attach an empty message's replies to its parent
                pending += [(reply, depth) for reply in reversed(replies)]
            else:
                path.append(message)
                pending += [(reply, depth + 1) for reply in reversed(replies)]
            start = max(0, first_new - MAX_SHARED_TURNS)
            if first_new < len(path) and (not replies or len(path) - start == MAX_TURNS):
                yield Branch(grounding, path[start:], first_new - start, start > 0)
                first_new = len(path)
