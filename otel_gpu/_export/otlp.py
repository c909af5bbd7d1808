"""Where OTLP goes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from otel_gpu._config import standard
from otel_gpu._config.secrets import public_url
from otel_gpu._util.log import warn_once

Signal = Literal["traces", "metrics"]

NO_LIMIT = 2_000_000.0  # seconds, near the most that a socket accepts


@dataclass(frozen=True)
class Destination:
    signal: Signal
    url: str
    is_grpc: bool

    @property
    def port(self) -> int:
        url = urlsplit(self.url)
        return url.port or (443 if url.scheme == "https" or self.is_grpc else 80)

    @property
    def proxy_schemes(self) -> tuple[str, ...]:
        """Whose `*_proxy` variables apply, the one that wins first."""
        return ("grpc", "https", "http") if self.is_grpc else (urlsplit(self.url).scheme, "all")

    def setting(self, option: str) -> Any:
        return standard.otlp(self.signal, option).read()

    def headers(self) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in (self.setting("HEADERS") or "").split(",") if pair.strip())
        return {name.strip().lower(): unquote(value.strip()) for name, _, value in pairs}

    def __str__(self) -> str:
        return f"{public_url(self.url)} ({'gRPC' if self.is_grpc else 'HTTP'})"


def destination(signal: Signal) -> Destination:
    variable = standard.otlp(signal, "ENDPOINT")
    protocol = standard.otlp(signal, "PROTOCOL").read()
    given: str = variable.read() or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    parts = urlsplit(given if "://" in given else "//" + given)
    is_grpc = protocol == "grpc" or (protocol is None and parts.port == 4317)
    if not parts.scheme:
        insecure = standard.otlp(signal, "INSECURE").read() if is_grpc else None
        local = parts.hostname in ("localhost", "127.0.0.1", "::1") or (parts.port == 4318 and not is_grpc)
        plain = local and not standard.otlp(signal, "CERTIFICATE").read() if insecure is None else insecure
        parts = parts._replace(scheme="http" if plain else "https")
        if insecure is None:
            guess = public_url(parts.geturl())
            problem = f"{variable.name} has no scheme, so {guess} is used: begin it with http:// or https://"
            warn_once(problem, "%s.", problem)
    if not is_grpc and signal.upper() not in variable.name:
        parts = parts._replace(path=f"{parts.path.rstrip('/').removesuffix(f'/v1/{signal}')}/v1/{signal}")
    return Destination(signal, parts.geturl(), is_grpc)


def timeout(signal: Signal) -> float:
    """Seconds for one batch with its retries. Infinite for a setting of 0."""
    seconds: float = standard.otlp(signal, "TIMEOUT").read() or 10.0
    return min(seconds, standard.BATCH_TIMEOUT_MS.read() / 1000) if signal == "traces" else seconds


@functools.lru_cache(maxsize=16)
def same_collector(one: str, other: str) -> bool:
    """Whether two endpoints are one, perhaps by its gRPC port and its HTTP port."""

    def place(text: str) -> tuple[str | None, int | None]:
        url = urlsplit(text if "://" in text else "//" + text)
        host = "localhost" if url.hostname in ("127.0.0.1", "::1") else url.hostname
        return host, None if url.port in (443, 4317, 4318) else url.port

    return place(one) == place(other)
