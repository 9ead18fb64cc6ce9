"""Bundling the page's assets and its data into one HTML file."""

import base64
import gzip
import hashlib
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

_SCRIPTS = "dom", "data", "search", "csv", "view", "overview", "types", "probes", "example", "explorer", "main"


def render_page(content: dict[str, Any]) -> bytes:
    """`content` is gzipped and base64-encoded, so the browser never parses user text as HTML."""
    style = _read_asset("page.css")
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    compressed = gzip.compress(msgspec.json.encode(content), compresslevel=6, mtime=0)
    page = Template(_read_asset("page.html")).substitute(
        style=style,
        style_hash=_hash_source(style),
        script=script,
        script_hash=_hash_source(script),
        content=base64.b64encode(compressed).decode(),
    )
    return page.encode()


def _read_asset(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _hash_source(source: str) -> str:
    """The hash that allows `source` in the page's Content Security Policy."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
