"""Who may see a page, and which posts it believes."""

from __future__ import annotations

import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class Access:
    """It keeps no state, so that every worker of a service gives the same answers."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._cookie_value = self._derived("cookie")
        # Browsers share cookies between ports, so pages with different tokens need different names.
        self._cookie_name = f"otel_gpu_profile_{self._derived('name')[:4]}"
        self.form_key = self._derived("form")

    def _derived(self, purpose: str) -> str:
        return hmac.new(self._token.encode(errors="replace"), purpose.encode(), "sha256").hexdigest()

    def is_token(self, given: str) -> bool:
        return _same(given.strip(), self._token)

    def is_form_key(self, given: str) -> bool:
        return _same(given, self.form_key)

    def has_bearer(self, headers: Mapping[str, str]) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and self.is_token(given)

    def has_cookie(self, headers: Mapping[str, str]) -> bool:
        cookies = (part.strip().partition("=") for part in headers.get("cookie", "").split(";"))
        return any(
            name == self._cookie_name and _same(value, self._cookie_value) for name, _, value in cookies
        )

    def cookie(self, secure: bool, path: str = "") -> str:
        """With no path it belongs to the page's prefix. `Lax` lets it come along with a link from Jaeger."""
        flags = "; Secure" * secure + (path and f"; Path={path}")
        return f"{self._cookie_name}={self._cookie_value}; HttpOnly; SameSite=Lax{flags}"


def is_cross_site(headers: Mapping[str, str]) -> bool:
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    try:
        hosts = (headers.get("host"), headers.get("x-forwarded-host"))
        return "origin" in headers and urlsplit(headers["origin"]).netloc not in filter(None, hosts)
    except ValueError:
        return True
