"""Takes the queries of URLs out of other libraries' spans. They hold keys and users' text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from otel_gpu._config.secrets import public_text, public_url

#: Attributes that hold nothing else, such as `url.query` and `http.query_string`. A database's query is not meant.
_QUERY_KEY = re.compile(r"(url|uri|http|request)[._](.*[._])?(query|fragment)|query_?string", re.IGNORECASE)
_URL_KEY = re.compile(r"(^|[._])(url|uri|target|path|referr?er|location)($|[._])", re.IGNORECASE)


def remove(value: Any, key: str = "") -> Any:
    """From a text, a list, or a span's attributes. `key` names the attribute that holds the value."""
    if isinstance(value, Mapping):
        return {name: remove(each, name) for name, each in value.items() if not _QUERY_KEY.search(name)}
    if isinstance(value, tuple):
        return tuple(remove(each, key) for each in value)
    if not isinstance(value, str) or ("?" not in value and "://" not in value):
        return value
    return public_url(value) if _URL_KEY.search(key) else public_text(value)
