"""The main thread's recent calls, by the sequence numbers of the nodes that they made.

Tagging a node costs as much as a small operation does, and appending to a list next to nothing. So the mode tags a
call whose instruction has not run lately, which covers long-lived graphs, and journals those that repeat. Sequence
numbers are per thread, so the journal is used only while no other thread's nodes can be mistaken for its own.
"""

from __future__ import annotations

import bisect
from collections import deque
from typing import TYPE_CHECKING, Any

from gradsan.internals import nodes
from gradsan.observe.records import Epoch, Tag

if TYPE_CHECKING:
    from gradsan.observe.operations import Operation
    from gradsan.observe.spots import Spot

FIELDS = 3  # for each call: the number of its first node, its `Repeat`, and how many nodes it made
PAGE_SIZE = 16_384 * FIELDS  # beyond this, an epoch's calls are tagged
_MOST_ITEMS = 3 * PAGE_SIZE
_PAGE_WEIGHT = 16 * FIELDS  # what a page and its epoch take up themselves
RECENT = 16  # for this many passes after a tagged call, the same instruction's calls are journaled


class Repeat:
    """What all calls of one function by one instruction have in common."""

    __slots__ = ("caller", "code", "first_node", "func", "invoke", "operation", "spot")

    def __init__(self, spot: Spot, caller: Spot, operation: Operation) -> None:
        self.spot, self.caller, self.operation = spot, caller, operation
        # For the mode's shortcut.
        self.code, self.invoke = caller.code, caller.invoke
        self.func: Any = None
        self.first_node = 0  # of the latest call

    def tag(self, first_node: int, epoch: Epoch) -> Tag:
        return tuple.__new__(Tag, (first_node, self.spot, self.caller, self.operation, epoch))


class Page(list[Any]):
    """The calls of one epoch. It is flat, since a tuple for each call would keep the garbage collector busy."""

    __slots__ = ("epoch",)
    epoch: Epoch  # set with the first call, so that an empty page keeps none alive


_pages: deque[Page] = deque()  # oldest first
_items = 0  # in all pages but the last
_other_threads = False


def new_page() -> Page:
    global _items
    if _pages and not _pages[-1]:
        return _pages[-1]
    _items += len(_pages[-1]) + _PAGE_WEIGHT if _pages else 0
    _pages.append(Page())
    while _items > _MOST_ITEMS:
        _items -= len(_pages.popleft()) + _PAGE_WEIGHT
    return _pages[-1]


def clear() -> None:
    global _items, _other_threads
    _pages.clear()
    _items, _other_threads = 0, False


def distrust() -> None:
    """Another thread makes nodes too, so a number alone no longer tells whose a node is."""
    global _other_threads
    _other_threads = True


def is_trusted() -> bool:
    return not _other_threads


def tag_of(node: nodes.Node) -> Tag | None:
    tag = _tag_at(nodes.sequence_number(node))
    if tag is None or not _other_threads:
        return tag
    return tag if node.name().lower().startswith(tag.operation.name.replace("_", "") + "backward") else None


def _tag_at(sequence_number: int) -> Tag | None:
    for page in reversed(list(_pages)):
        if page and page[0] <= sequence_number:
            start = FIELDS * (bisect.bisect(range(0, len(page), FIELDS), sequence_number, key=page.__getitem__) - 1)
            first_node, repeat, made = page[start : start + FIELDS]
            return repeat.tag(first_node, page.epoch) if sequence_number < first_node + made else None
    return None
