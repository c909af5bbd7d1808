"""What is said once about the process, rather than on every span."""

from __future__ import annotations

import os
import socket
import sys
import uuid
from pathlib import Path

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from otel_gpu._cuda.facts import versions
from otel_gpu._model import names
from otel_gpu._util.interrupts import reraise_interrupt

_shared = _users = Resource({})  # the same in this process and its forks
_own: Resource | None = None
_applications: tuple[Resource, Resource] | None = None


def describe(service_name: str | None, as_application: Resource | None = None) -> None:
    global _shared, _users
    after_fork()
    if as_application is not None:
        _shared, _users = Resource({names.HOST_NAME: socket.gethostname()}), as_application
        return
    torch, cuda = versions()
    facts = {names.HOST_NAME: socket.gethostname(), names.TORCH_VERSION: torch, names.CUDA_VERSION: cuda}
    detected = _detect()
    if service_name or str(detected.attributes[names.SERVICE_NAME]).startswith("unknown_service"):
        detected = detected.merge(Resource({names.SERVICE_NAME: service_name or _program_name()}))
    _shared = Resource({key: value for key, value in facts.items() if value}).merge(detected)
    _users = OTELResourceDetector().detect()


def _detect() -> Resource:
    """`Resource.create` starts a pool of threads, which Python refuses once it exits."""
    try:
        return Resource.create()
    except RuntimeError:
        reraise_interrupt()
        return Resource({names.SERVICE_NAME: "unknown_service"}).merge(OTELResourceDetector().detect())


def _program_name() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return name if name and not name.startswith("-") else "python"


def of_this_process() -> Resource:
    global _own
    if _own is None:
        instance = Resource({names.SERVICE_INSTANCE: str(uuid.uuid4())})
        _own = _shared.merge(instance).merge(_users).merge(Resource({names.PID: os.getpid()}))
    return _own


def of_application(theirs: Resource) -> Resource:
    """What its provider says, with this process's pid, and with our facts where it has none."""
    global _applications
    if _applications is None or _applications[0] is not theirs:
        _applications = theirs, of_this_process().merge(theirs).merge(Resource({names.PID: os.getpid()}))
    return _applications[1]


def after_fork() -> None:
    global _own, _applications
    _own = _applications = None
