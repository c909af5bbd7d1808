"""Environment variables with a type: how one is declared and read."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from otel_gpu._config import secrets
from otel_gpu._util.log import warn_once

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
#: Before a name: the value that the variable had, until a library set it for its own use.
KEPT = "_OTEL_GPU_KEPT_"


@dataclass(frozen=True)
class Type(Generic[T_co]):
    allowed: str  # completes "it must be ..."
    parse: Callable[[str], T_co]  # raises ValueError


@dataclass(frozen=True)
class Variable(Generic[T_co]):
    name: str
    type: Type[T_co]
    default: T_co

    def text(self) -> str:
        """The value as set, less stray white space. Empty means unset."""
        return os.environ.get(KEPT + self.name, os.environ.get(self.name, "")).strip()

    def problem(self) -> str | None:
        try:
            if text := self.text():
                self.type.parse(text)
        except ValueError:
            shown = f"={text[:100]!r}" if secrets.public(self.name, text) == text else ""
            return f"{self.name}{shown} is ignored: it must be {self.type.allowed}"
        return None

    def read(self) -> T_co:
        """The value, or the default. A bad value is warned of once."""
        if problem := self.problem():
            warn_once(problem, "%s.", problem)
            return self.default
        return self.type.parse(text) if (text := self.text()) else self.default


def checked(allowed: str, parse: Callable[[str], T], valid: Callable[[T], object]) -> Type[T]:
    def parse_and_check(text: str) -> T:
        if not valid(value := parse(text)):
            raise ValueError(text)
        return value

    return Type(allowed, parse_and_check)


def choice(*words: str) -> Type[str]:
    return checked(f"{', '.join(words[:-1])} or {words[-1]}", str.lower, lambda word: word in words)


def _boolean(text: str) -> bool:
    return ("false", "true", "0", "1", "no", "yes", "off", "on").index(text.lower()) % 2 == 1


TEXT = Type("text", str)
PATH = Type("a path", lambda text: os.path.abspath(os.path.expanduser(text)))
NAMES = Type("names with commas", lambda text: tuple(dict.fromkeys(re.findall(r"[^,\s]+", text.lower()))))
BOOLEAN = Type("true or false", _boolean)
COUNT = checked("a whole number above 0", int, lambda n: 0 < n < 2**31)
WHOLE = checked("a whole number, 0 or more", int, lambda n: 0 <= n < 2**31)
SECONDS = checked("a number of seconds above 0", float, lambda s: 0 < s < math.inf)
SECONDS_OR_ZERO = checked("a number of seconds, 0 or more", float, lambda s: 0 <= s < math.inf)
