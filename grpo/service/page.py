"""Renders the dashboard as one HTML file, with its styles and scripts inline."""

import base64
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from aiohttp import web

_STATIC = Path(__file__).with_name("static")
_STYLES = ("vendor/uPlot.min.css", "style.css")
_OURS = (
    *("common", "server", "overview", "warnings", "tasks", "scores", "comparison", "pipeline"),
    *("curves", "chart", "messages", "search", "groups", "episodes", "main"),
)
_SCRIPTS = ("vendor/uPlot.iife.min.js", *(f"{name}.js" for name in _OURS))


def render(runs: list[dict[str, Any]] | None) -> str:
    """Returns a static report of `runs`, or the live dashboard if that is None."""
    style = "\n".join(map(_read, _STYLES))
    script = "\n".join(map(_read, _SCRIPTS))
    script = f"/* uPlot: {_read('vendor/uPlot-LICENSE')} */\n{script}"
    server = "'self'" if runs is None else "'none'"
    # The policy allows only this script and style, in case a bug ever lets a completion's text become markup.
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data: blob:; "
        f"connect-src {server}; base-uri 'none'; form-action 'none'"
    )
    parts = {
        "policy": f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        "style": f"<style>{style}</style>",
        "script": f"<script>{script}</script>",
        "runs": f'<script id="runs" type="application/json">{as_json(runs)}</script>',
    }
    return _read("index.html").format_map(parts)


def as_json(value: Any) -> str:
    return json.dumps(value).replace("<", "\\u003c")  # so that no text can close the script element


@functools.cache
def dashboard() -> bytes:
    return render(None).encode()


def response(status: int) -> web.Response:
    return web.Response(body=dashboard(), status=status, content_type="text/html", charset="utf-8")


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
