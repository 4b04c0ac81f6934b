"""A WSGI app with logins in the memory of its worker. A user who is not logged in gets 401."""

import os
import secrets
import time
from http.cookies import SimpleCookie
from pathlib import Path

folder = Path(os.environ["FOLDER"])
sessions = set()


def stay_busy():
    """Says that this worker is busy, and keeps it so until the test releases it."""
    (folder / f"busy-{os.getpid()}").touch()
    while not (folder / "release").exists():
        time.sleep(0.02)


def application(environ, start_response):
    path = environ["PATH_INFO"]
    cookie = SimpleCookie(environ.get("HTTP_COOKIE", "")).get("sid")
    status, headers = "200 OK", []
    if path == "/login":
        session = secrets.token_hex()
        sessions.add(session)
        headers.append(("Set-Cookie", f"sid={session}"))
    elif path != "/" and (cookie is None or cookie.value not in sessions):
        status = "401 Unauthorized"
    elif path == "/busy":
        stay_busy()
    start_response(status, headers)
    return [os.environ["BACKEND"].encode()]
