"""Reply trees, in which each message answers its parent."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from datamodules.corpora.custom.messages import Conversation, Message
from datamodules.corpora.faults import MAX_TURNS, warn_about_lines
from datamodules.corpora.sources import Source
from retort_core.errors import UserError

# Every branch repeats the messages above it, so without a limit a deep tree would take quadratic memory.
MAX_SHARED_TURNS = 100
_NO_PARENT = frozenset(["", "0", "-1", "null", "none", "nan", "na", "n/a"])
_KEEP_ORDER = "data.parent_column=none reads the messages as a chat, in order."


class Branch(NamedTuple):
    grounding: str
    messages: list[Message]
    first_new: int  # the messages before this one are also in an earlier branch
    is_cut: bool  # older ones were left out


class Tree(NamedTuple):
    messages: list[Message]  # each after its parent
    parents: list[int | None]


def marked_as_tree(conversation: Conversation) -> Conversation:
    if not (parents := {message.place.parent for message in conversation.messages} - {""}):
        return conversation
    ids = {message.place.id for message in conversation.messages}
    has_parents = any(name in ids or name.lower() not in _NO_PARENT for name in parents)
    return conversation._replace(is_tree=True) if has_parents else conversation


def trees_of(conversation: Conversation, source: Source, may_be_chat: bool) -> Iterator[Tree]:
    """A dialogue's messages are one tree. Otherwise each root, or each absent parent, has its own."""
    messages = conversation.messages
    children, roots, orphans = _links(messages, source)
    if orphans and not children:
        raise UserError(
            f"{source.at(orphans[0])}: no message has the id that this one answers. Name the ids' field with "
            f"data.id_column; {_KEEP_ORDER}"
        )
    lone = [at for group in roots.values() for at in group if at not in children]
    if may_be_chat and 2 * len(lone) > len(messages):
        raise UserError(
            f"{source.at(messages[lone[0]].line)}: most of these messages name no parent and have no reply, "
            f"so they are no reply tree. {_KEEP_ORDER}"
        )
    warn_about_lines(source, orphans, "the parent is not in the file, so these messages are only context.")
    unreached = set(range(len(messages)))
    for group in roots.values() if conversation.is_whole_file else [list(chain(*roots.values()))]:
        tree, pending = Tree([], []), list[tuple[int, int | None]]((at, None) for at in reversed(group))
        while pending:
            at, parent = pending.pop()
            unreached.remove(at)
            pending += [(child, len(tree.messages)) for child in reversed(children.get(at, ()))]
            tree.messages.append(messages[at])
            tree.parents.append(parent)
        yield tree
    if unreached:
        line = messages[min(unreached)].line
        raise UserError(f"{source.at(line)}: this message's parents lead round in a circle.")


def _links(
    messages: Sequence[Message], source: Source
) -> tuple[dict[int, list[int]], dict[int | str, list[int]], list[int]]:
    """Each message's replies, the roots of each tree, and the lines of those whose parent is absent."""
    last_of: dict[str, int] = {}
    parents: dict[int, int] = {}
    for at, message in enumerate(messages):
        if not (name := message.place.id):
            raise UserError(f"{source.at(message.line)}: this message has no id. {_KEEP_ORDER}")
        if name in last_of:
            if messages[last_of[name]].place is not message.place:
                raise UserError(f"{source.at(message.line)}: an earlier message has the id {name[:50]} too.")
            parents[at] = at - 1  # a message's text and its tool call
        last_of[name] = at
    children, roots, orphans = defaultdict(list), defaultdict[int | str, list[int]](list), []
    for at, message in enumerate(messages):
        name = message.place.parent
        if at in parents or (name in last_of and name != message.place.id):
            children[parents[at] if at in parents else last_of[name]].append(at)
        elif name == message.place.id or name.lower() in _NO_PARENT:
            roots[at].append(at)
        else:
            roots[name].append(at)
            orphans.append(message.line)
    return children, roots, orphans


def branches_of(tree: Tree, grounding: str) -> Iterator[Branch]:
    """Paths down the tree, in which each message is new exactly once."""
    children = defaultdict(list)
    for at, parent in enumerate(tree.parents):
        children[parent].append(at)
    starts = deque((at, tree.messages[at].place.grounding or grounding) for at in children[None])
    while starts:
        root, grounding = starts.popleft()
        pending, path, first_new = [(root, 0)], list[Message](), 0
        while pending:
            at, depth = pending.pop()
            message, replies = tree.messages[at], children.get(at, [])
            del path[depth:]
            first_new = min(first_new, depth)
            if not message.text or (message.role == "system" and not depth):
                # The replies to a deleted message answer nothing that is left, so they start afresh.
                starts += [(reply, f"{grounding} {message.text}".strip()) for reply in replies]
                replies = []
            else:
                path.append(message)
                pending += [(reply, depth + 1) for reply in reversed(replies)]
            start = max(0, first_new - MAX_SHARED_TURNS)
            if first_new < len(path) and (not replies or len(path) - start == MAX_TURNS):
                yield Branch(grounding, path[start:], first_new - start, start > 0)
                first_new = len(path)
