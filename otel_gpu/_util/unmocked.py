"""Files and sockets as they were at import, so that a mock in the program's tests gets no call from our threads.

They are partials because pyfakefs also replaces every module's own references to the real functions.
"""

from __future__ import annotations

import os
import socket
from functools import partial
from types import FunctionType
from typing import Any


def _with_todays_globals(function: Any) -> Any:
    if not isinstance(function, FunctionType):
        return function
    names = dict(function.__globals__)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def subclass(kind: type) -> Any:
    """One with its own copy of each method, which a mock of `kind`'s does not reach."""
    methods = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    own = {name: each for name, each in methods.items() if isinstance(each, FunctionType)}
    return type(kind.__name__, (kind,), own)


open_file: Any = partial(open)
open_descriptor = partial(os.open)
create_connection = _with_todays_globals(socket.create_connection)
