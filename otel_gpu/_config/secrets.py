"""What counts as a secret. None is printed, logged, or sent to another process."""

from __future__ import annotations

import re

#: Variables whose whole value is one. A client's key is a file's path, and a credential provider a plug-in's name.
_SECRET_NAME = re.compile(
    r"HEADERS|TOKEN(?!IZ)|PASSW|PASSPHRASE|SECRET|AUTH(?!ORS?$)|_DSN|CREDENTIAL(?!_PROVIDER)|(?<!CLIENT_)KEY",
    re.IGNORECASE,
)
# A password may hold a slash or a question mark that was not escaped.
_USER = re.compile(r"(?:^|(?<=://))(?:[^/?]*|[^/:\[]*:(?!\d*[/?])[^@]*(?:@[^/]*)?)@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
#: A decoded query has spaces, so it is taken to last until the line's end, or until urllib3 gives its cause.
_URL_IN_TEXT = re.compile(r"(?<![\w/])(?:\w+:/)?/[^\s?]*(?:\?\S(?:(?! \(Caused by ).)*)?")


def public_url(url: str) -> str:
    """Without its user, password, query and fragment."""
    return _QUERY.sub("", _USER.sub("", url))


def public_text(text: str) -> str:
    """With each URL in it made public. A link to a heading stays whole."""
    if "?" not in text and "://" not in text:
        return text
    return _URL_IN_TEXT.sub(lambda url: public_url(url[0]) if re.search("[?@=]", url[0]) else url[0], text)


def public(name: str, value: str) -> str | None:
    """An environment variable's value without its secrets, or None if it is one as a whole."""
    if _SECRET_NAME.search(name):
        return None
    if name.endswith(("ENDPOINT", "URL")):
        return public_url(value)
    value = re.sub(r"\w+://[^\s,]*", lambda url: public_url(url[0]), value)
    pairs = (each.partition("=") for each in value.split(","))  # as in OTEL_RESOURCE_ATTRIBUTES
    return ",".join("".join(pair) for pair in pairs if not (pair[1] and _SECRET_NAME.search(pair[0])))
