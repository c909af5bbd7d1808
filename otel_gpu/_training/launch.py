"""A random id that all ranks of one launch agree on, with no collective."""

from __future__ import annotations

import os
import uuid
import weakref
from typing import TYPE_CHECKING

from otel_gpu._compat import torch_names
from otel_gpu._util import threads
from otel_gpu._util.log import warn_once

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: The first step gives the store this long, once. It usually answers within a millisecond.
_TIMEOUT = 0.25

_own = uuid.uuid4().hex


class _Question:
    """Whichever rank asks first puts its id in the process group's store, and the others read it."""

    def __init__(self, group: ProcessGroup) -> None:
        self.group = weakref.ref(group)
        self.answer: str | None = None
        self.waited = False
        self.answered = threads.Event()
        # A stuck store blocks past its own timeout.
        threads.Thread("launch", self._ask)

    def _ask(self) -> None:
        # torchrun keeps its store across restarts, and its TORCHELASTIC_RUN_ID is often "none".
        key = f"otel_gpu/launch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        try:
            if (store := torch_names.default_store()) is not None:
                self.answer = store.compare_set(key, "", uuid.uuid4().hex).decode()
        except Exception as error:
            warn_once(
                "store", "each rank's steps get traces of their own: the store failed (%s).", str(error)
            )
        self.answered.set()


_question: _Question | None = None
_inherited_group: int | None = None


def own_group() -> ProcessGroup | None:
    """The default group, if it has other ranks and is not a forked child's copy of its parent's."""
    group = torch_names.process_group()
    return None if group is None or group.size() == 1 or id(group) == _inherited_group else group


def ask() -> _Question | None:
    """Starts finding out, if there is a process group to agree with."""
    global _question
    if (group := own_group()) is None:
        return None
    if _question is None or _question.group() is not group:
        _question = _Question(group)
    return _question


def identify() -> tuple[str, bool]:
    """The launch's id, and whether the other ranks have the same."""
    if (question := ask()) is not None:
        if not question.waited:
            question.waited = True
            question.answered.wait(_TIMEOUT)
        if question.answer:
            return question.answer, True
    return _own, False


def after_fork() -> None:
    global _own, _question, _inherited_group
    group = torch_names.process_group()  # its store is the parent's socket
    _own, _question, _inherited_group = uuid.uuid4().hex, None, None if group is None else id(group)
