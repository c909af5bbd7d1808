"""The standard `OTEL_*` variables, checked before the SDK sees them: it raises on some mistakes."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any, TypeVar
from urllib.parse import urlsplit

from otel_gpu._config.settings import SDK_DISABLED
from otel_gpu._config.variables import BOOLEAN, COUNT, NAMES, TEXT, WHOLE, Type, Variable, checked, choice
from otel_gpu._util.log import warn_once

T = TypeVar("T")

VARIABLES: dict[str, Variable[Any]] = {SDK_DISABLED.name: SDK_DISABLED}


def _declare(name: str, kind: Type[T], default: T) -> Variable[T]:
    variable = VARIABLES[name] = Variable(name, kind, default)
    return variable


def plug_in(group: str, name: str) -> Any:
    """The entry point that an installed package offers under that name, if any does."""
    return next((each for each in entry_points(group=group) if each.name.lower() == name), None)


def _is_url(text: str) -> bool:
    url = urlsplit(text if "://" in text else "http://" + text)
    return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in text


def _are_pairs(text: str) -> bool:
    return all(re.fullmatch(r"[^=]+=.*", pair.strip()) for pair in text.split(",") if pair.strip())


def _are_headers(text: str) -> bool:
    header = r"[\w!#$%&'*+.^`|~-]+\s*=\s*[ !#-+\--:<-\[\]-~]*"
    return all(re.fullmatch(header, pair.strip(), re.ASCII) for pair in text.split(",") if pair.strip())


def _seconds(text: str) -> float:
    # 0 means no limit. The specification counts milliseconds and Python's exporters seconds, so people write both.
    value = float(text)
    return (value if value < 1000 else value / 1000) or math.inf


_SAMPLERS = [
    prefix + name for prefix in ("", "parentbased_") for name in ("always_on", "always_off", "traceidratio")
]
_SAMPLER = checked(
    f"{', '.join(_SAMPLERS)} or an installed sampler",
    str.lower,
    lambda name: name in _SAMPLERS or plug_in("opentelemetry_traces_sampler", name),
)
_TIMEOUT_MS = Type(
    "a whole number of milliseconds, or 0 for no limit", lambda text: WHOLE.parse(text) or math.inf
)
_FILE = checked(
    "a file that can be read", str, lambda path: os.path.isfile(path) and os.access(path, os.R_OK)
)
_TRACEPARENT = checked(
    "of the form 00-<32 hex digits>-<16 hex digits>-01",
    str.lower,
    lambda text: re.fullmatch(
        r"(?!ff)[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}(-.*)?", text
    ),
)

SERVICE_NAME = _declare("OTEL_SERVICE_NAME", TEXT, None)
_declare("OTEL_RESOURCE_ATTRIBUTES", checked("key=value pairs with commas", str, _are_pairs), None)
TRACES_EXPORTER = _declare("OTEL_TRACES_EXPORTER", NAMES, None)
METRICS_EXPORTER = _declare("OTEL_METRICS_EXPORTER", NAMES, None)
SAMPLER = _declare("OTEL_TRACES_SAMPLER", _SAMPLER, "parentbased_always_on")
SAMPLER_ARG = _declare("OTEL_TRACES_SAMPLER_ARG", TEXT, None)
SAMPLER_RATIO = Variable(SAMPLER_ARG.name, checked("a number from 0 to 1", float, lambda x: 0 <= x <= 1), 1.0)
TRACEPARENT = _declare("TRACEPARENT", _TRACEPARENT, None)
TRACESTATE = _declare("TRACESTATE", TEXT, None)
QUEUE_SIZE = _declare("OTEL_BSP_MAX_QUEUE_SIZE", COUNT, 32_768)
BATCH_SIZE = _declare("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", COUNT, 512)
BATCH_DELAY_MS = _declare("OTEL_BSP_SCHEDULE_DELAY", WHOLE, 1000)
BATCH_TIMEOUT_MS = _declare("OTEL_BSP_EXPORT_TIMEOUT", _TIMEOUT_MS, math.inf)
METRIC_INTERVAL_MS = _declare("OTEL_METRIC_EXPORT_INTERVAL", COUNT, 60_000)
PROMETHEUS_HOST = _declare("OTEL_EXPORTER_PROMETHEUS_HOST", TEXT, "localhost")
PROMETHEUS_PORT = _declare(
    "OTEL_EXPORTER_PROMETHEUS_PORT", checked("a port number", int, lambda port: 0 < port < 65_536), 9464
)
METRIC_TIMEOUT_MS = _declare("OTEL_METRIC_EXPORT_TIMEOUT", _TIMEOUT_MS, 30_000)
_declare("OTEL_METRICS_EXEMPLAR_FILTER", choice("trace_based", "always_on", "always_off"), "trace_based")
for _limit in ("", "SPAN_", "EVENT_", "LINK_"):
    _declare(f"OTEL_{_limit}ATTRIBUTE_COUNT_LIMIT", WHOLE, 128)
for _limit in (
    "SPAN_EVENT_COUNT",
    "SPAN_LINK_COUNT",
    "ATTRIBUTE_VALUE_LENGTH",
    "SPAN_ATTRIBUTE_VALUE_LENGTH",
):
    _declare(f"OTEL_{_limit}_LIMIT", WHOLE, None)

_OTLP: dict[str, Type[Any]] = {
    "ENDPOINT": checked("a URL such as http://localhost:4318", str, _is_url),
    "PROTOCOL": choice("grpc", "http/protobuf"),
    "HEADERS": checked("name=value pairs with commas, the values URL-encoded", str, _are_headers),
    "COMPRESSION": choice("gzip", "deflate", "none"),
    "TIMEOUT": checked("a number above 0, or 0 for no limit", _seconds, lambda seconds: seconds > 0),
    "INSECURE": BOOLEAN,
    "CERTIFICATE": _FILE,
    "CLIENT_CERTIFICATE": _FILE,
    "CLIENT_KEY": _FILE,
}
for _signal in ("", "TRACES_", "METRICS_"):
    for _option, _kind in _OTLP.items():
        _declare(f"OTEL_EXPORTER_OTLP_{_signal}{_option}", _kind, None)


def exporters(signal: str) -> list[str]:
    """Those that are asked for and exist, `none` too."""
    variable, own = (TRACES_EXPORTER, []) if signal == "traces" else (METRICS_EXPORTER, ["prometheus"])
    own, known = ["otlp", *own, "console", "none"], []
    for name in variable.read() or ():
        if name in own or plug_in(f"opentelemetry_{signal}_exporter", name):
            known.append(name)
        else:
            problem = f"{name!r} in {variable.name} is ignored: it must be {', '.join(own)} or an installed exporter"
            warn_once(problem, "%s.", problem)
    return known


def otlp(signal: str, option: str) -> Variable[Any]:
    """The signal's own variable if it has a good value, else the general one."""
    specific = VARIABLES[f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}"]
    return specific if specific.read() is not None else VARIABLES[f"OTEL_EXPORTER_OTLP_{option}"]


@contextlib.contextmanager
def tidied() -> Iterator[None]:
    """While the SDK reads the environment, bad and empty values are absent and the rest are as it likes them."""
    originals = {}
    for name, variable in VARIABLES.items():
        if (original := os.environ.get(name)) is None:
            continue
        value = variable.read()
        if variable.problem() or not variable.text():
            originals[name] = os.environ.pop(name)
            continue
        tidy = str(value).lower() if isinstance(value, bool) else value
        if not isinstance(tidy, str):
            tidy = variable.text()
        if tidy != original:
            originals[name], os.environ[name] = original, tidy
    try:
        yield
    finally:
        os.environ.update(originals)
