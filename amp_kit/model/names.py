"""Looks up names and glob patterns, without trying each pattern on each name."""

import bisect
import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

_T = TypeVar("_T")
_WILDCARD = re.compile(r"[*?\[\]]")


class Names(Generic[_T]):
    def __init__(self, named: Iterable[tuple[str, _T]]) -> None:
        self.by_name: dict[str, list[_T]] = {}  # models that are converted together share names
        self.members: dict[_T, str] = {}  # with the first name of each
        for name, member in named:
            self.by_name.setdefault(name, []).append(member)
            self.members.setdefault(member, name)
        self._forwards = sorted(self.by_name)
        self._backwards = sorted(name[::-1] for name in self.by_name)

    def matching(self, pattern: str) -> list[_T]:
        """A name stands for itself, also if it holds a wildcard."""
        found = list(self.by_name.get(pattern, ()))
        if len(pieces := _WILDCARD.split(pattern)) > 1:
            for name in self._candidates(pieces[0], pieces[-1]):
                if name != pattern and fnmatchcase(name, pattern):
                    found += self.by_name[name]
        return found

    def _candidates(self, start: str, end: str) -> list[str]:
        """Those that begin with `start` or those that finish with `end`, whichever are fewer."""
        starting, ending = _places(self._forwards, start), _places(self._backwards, end[::-1])
        if len(starting) <= len(ending):
            return [self._forwards[place] for place in starting]
        return [self._backwards[place][::-1] for place in ending]


def _places(ordered: list[str], start: str) -> range:
    beyond = start + chr(sys.maxunicode)
    return range(bisect.bisect_left(ordered, start), bisect.bisect_left(ordered, beyond))
