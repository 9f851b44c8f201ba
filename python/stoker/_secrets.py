"""Keeps tokens and passwords out of what is shown or recorded."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from stoker import _C

_SHORTEST_SECRET = 6
"""Anything shorter is taken for a secret only as a whole word, and not from the environment."""

# `names_a_secret` is too wide for a model's config, which needs its pad_token and tokenizer_class.
_CREDENTIAL = re.compile(
    r"^(token|key|pwd)$"
    r"|(auth|access|api|bearer|hf|hub|huggingface|private|refresh|secret|session)[-_]?(token|key)$"
    r"|(auth|authorization|cookies?|credentials?|passwd|password|secret)$",
    re.IGNORECASE,
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def _in_uri(uri: str) -> Iterator[str]:
    if "://" not in uri:
        return
    login = uri.partition("://")[2].rpartition("@")[0]
    password = login.partition(":")[2]
    # A client that cuts the URI in the wrong place quotes only a piece.
    yield from (password, *re.split(r"[/?#@:]", password))
    for name, value in re.findall(r"[?&;](\w+)=([^&;]*)", uri):
        if _C.names_a_secret(name):
            yield value


def _in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _in(entry, is_secret or _C.names_a_secret(ascii(key).strip("'")))
    elif isinstance(value, (list, tuple)):
        for entry in value:
            yield from _in(entry, is_secret)
    elif isinstance(value, str):
        yield from _in_uri(value)
        if is_secret:
            yield value


def left_out_of(text: str, settings: Mapping[str, Any]) -> str:
    """Those in the settings and the environment, and whatever else has the form of one."""
    variables = {name: value for name, value in os.environ.items() if name != "PWD"}
    known = {*_in(settings), *(each for each in _in(variables) if len(each) >= _SHORTEST_SECRET)}
    spellings = {
        spelling
        for secret in known
        for plain in (_readable(secret), unquote(_readable(secret)))
        for spelling in (plain, quote(plain, safe=""), quote_plus(plain), repr(plain)[1:-1])
    }
    text = _readable(text)
    for secret in sorted(filter(None, spellings), key=len, reverse=True):
        edge = r"\b" if len(secret) < _SHORTEST_SECRET else ""
        text = re.sub(edge + re.escape(secret) + edge, "***", text)
    return _C.without_secrets(text)


def left_out_of_config(text: str) -> str:
    """JSON without its credentials, at any depth. If it has none, it stays as it was written."""
    config = json.loads(text)
    kept = without_credentials(config)
    return text if kept == config else json.dumps(kept, indent=2)


def without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: without_credentials(entry)
            for key, entry in value.items()
            if not (_CREDENTIAL.search(key) and _has_text(entry))
        }
    if isinstance(value, list):
        return [without_credentials(entry) for entry in value]
    if not isinstance(value, str):
        return value
    return _HUB_TOKEN.sub("***", _C.without_secrets(_readable(value)) if "://" in value else value)


def _has_text(value: Any) -> bool:
    """A number is no credential, as in a `rank_pattern` for the layers named "key"."""
    if isinstance(value, (dict, list)):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _readable(text: str) -> str:
    return text.encode(errors="replace").decode()
