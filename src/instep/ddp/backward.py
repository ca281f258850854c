"""Finds the end of the outermost backward pass."""

import weakref
from collections.abc import Iterable
from typing import Protocol

from instep.ddp import internals


class Listener(Protocol):
    number: int

    def backward_ended(self) -> None: ...


class _Pass:
    """Only autograd holds one, so that of a pass which fails disappears with it."""

    def __init__(self) -> None:
        self.listeners: set[Listener] = set()

    @internals.never_compiled
    def end(self) -> None:
        node = internals.running_node()
        if node is None:
            # Ranks may reach two models in different orders, but must reduce them in one.
            for listener in sorted(self.listeners, key=lambda listener: listener.number):
                listener.backward_ended()
            return

        @internals.never_compiled
        def back_in_outer_pass(*_: object) -> None:
            handle.remove()
            notify_at_end(self.listeners)

        handle = node.register_hook(back_in_outer_pass)


_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def notify_at_end(listeners: Iterable[Listener]) -> None:
    """Call during backward. Each listener hears once, however many passes re-entrant checkpointing nests."""
    fresh = _Pass()
    current = _passes.setdefault(internals.backward_id(), fresh)
    current.listeners.update(listeners)
    if current is fresh:
        internals.after_backward(current.end)
