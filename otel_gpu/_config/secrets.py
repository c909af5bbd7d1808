"""What counts as a secret. None is printed, logged, or sent to another process."""

from __future__ import annotations

import re

#: Variables whose whole value is one. A client's key is a file's path, and a credential provider a plug-in's name.
_SECRET_NAME = re.compile(
    r"HEADERS|TOKEN|PASSW|PASSPHRASE|SECRET|AUTH|_DSN|CREDENTIAL(?!_PROVIDER)|(?<!CLIENT_)KEY", re.IGNORECASE
)
# A password may hold a slash or a question mark that was not escaped.
_USER = re.compile(r"(?:^|(?<=://))(?:[^/?]*|[^/:\[]*:(?!\d*[/?])[^@]*(?:@[^/]*)?)@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)


def public_url(url: str) -> str:
    """Without its user, password, query and fragment."""
    return _QUERY.sub("", _USER.sub("", url))


def public(name: str, value: str) -> str | None:
    """An environment variable's value without its secrets, or None if it is one as a whole."""
    if _SECRET_NAME.search(name):
        return None
    if name.endswith(("ENDPOINT", "URL")):
        return public_url(value)
    return re.sub(r"\w+://[^\s,]*", lambda url: public_url(url[0]), value)
