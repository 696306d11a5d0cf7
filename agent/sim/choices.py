"""Checks on what a user asks of the simulator."""

from collections.abc import Collection

from agent.errors import UsageError
from agent.model.text import nearest

_WORTH_LISTING = 20


def one_of(word: str, choices: Collection[str], noun: str) -> str:
    """The choice that `word` names, in any letter case."""
    for choice in choices:
        if choice.lower() == word.lower():
            return choice
    message = f"unknown {noun} {word!r}."
    if guess := nearest(word, choices):
        message += f" Did you mean {guess}?"
    if len(choices) <= _WORTH_LISTING:
        message += f" Choose from {', '.join(choices)}."
    raise UsageError(message)


def within(number: int, lowest: int, highest: int, noun: str) -> int:
    if not isinstance(number, int) or not lowest <= number <= highest:
        raise UsageError(f"{noun} is a whole number from {lowest} to {highest}, not {number!r}.")
    return number
