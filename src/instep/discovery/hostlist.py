"""Slurm's notation for many hosts, such as ``gpu[01-04,09],login``."""

import itertools
import math
import re
from collections.abc import Sequence

from instep.errors import UsageError

MAX_HOSTS = 100_000

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")

_Ranges = list[tuple[range, int]]
"""What one pair of brackets holds: numbers, and the width to pad them to."""


def expand(text: str) -> list[str]:
    """The hosts in the order that ``scontrol show hostnames`` gives, repeats included."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise UsageError(f"The host list {_shown(text)} has unmatched brackets. Write it like gpu[01-04,09].")
    entries = []
    for entry in _ENTRY.findall(text):
        pieces = _BRACKETS.split(entry)
        entries.append((pieces[::2], [_ranges(inside, entry) for inside in pieces[1::2]]))
    count = sum(math.prod(sum(len(span) for span, _ in one) for one in brackets) for _, brackets in entries)
    if count > MAX_HOSTS:
        raise UsageError(f"The host list {_shown(text)} names over {MAX_HOSTS:,} hosts. Check its ranges.")
    return [host for literals, brackets in entries for host in _names(literals, brackets)]


def _ranges(inside: str, entry: str) -> _Ranges:
    ranges = []
    for part in inside.split(","):
        match = _RANGE.fullmatch(part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not match or not span:
            raise UsageError(
                f"{_shown(part)} in the host list {_shown(entry)} is not a number or a rising range. "
                "Write it like gpu[01-04,09]."
            )
        ranges.append((span, len(match[1])))
    return ranges


def _names(literals: Sequence[str], brackets: Sequence[_Ranges]) -> list[str]:
    choices = [[f"{n:0{width}}" for span, width in one for n in span] for one in brackets]
    # Slurm turns the last bracket fastest, then the first, the second and so on.
    names = []
    for numbers in itertools.product(*choices[-2::-1], *choices[-1:]):
        ordered = (*numbers[-2::-1], *numbers[-1:], "")
        names.append("".join(itertools.chain(*zip(literals, ordered, strict=True))))
    return names


def _shown(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
