"""How long jobs say what they are doing, without printing."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """Says nothing. The command line's subclass draws bars."""

    def track(self, items: Sequence[Item], task: str) -> Iterable[Item]:
        return items

    def say(self, message: str) -> None:
        pass
