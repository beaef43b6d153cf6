"""Spares the HTTP clients of a shared process the loading of certificates that they never use.

Each new client reads the machine's trusted certificates into a TLS context, which takes tens of milliseconds and most
of a megabyte. An agent makes a client for each episode, and the endpoint speaks plain HTTP.
"""

import functools
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_NEED_THEM = ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats")
_PUT_OFF = "_certificates_to_load"  # an attribute of a context


def load_only_when_needed() -> None:
    """Puts off each load of a file of certificates until its context is first used. What is verified stays the same."""
    load = ssl.SSLContext.load_verify_locations
    lock = threading.Lock()

    def load_later(context: ssl.SSLContext, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        if isinstance(cafile, str) and Path(cafile).is_file():
            vars(context).setdefault(_PUT_OFF, []).append((cafile, capath, cadata))
        else:  # it is quick, or an error
            load(context, cafile, capath, cadata)

    def loading_first(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def with_certificates(context: ssl.SSLContext, *args: Any, **kwargs: Any) -> Any:
            with lock:
                for locations in vars(context).pop(_PUT_OFF, ()):
                    load(context, *locations)
            return method(context, *args, **kwargs)

        return with_certificates

    methods = {name: loading_first(getattr(ssl.SSLContext, name)) for name in _NEED_THEM}
    for name, method in (methods | {"load_verify_locations": load_later}).items():
        setattr(ssl.SSLContext, name, method)
