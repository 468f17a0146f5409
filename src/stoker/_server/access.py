"""Who may ask for what. Tokens are kept only as digests, so none can reach a log."""

import base64
import contextlib
import hashlib
import hmac
import re
from pathlib import Path

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker._errors import SettingError
from stoker._paths import read_typed

SCOPES = ("read", "build")


class Tokens:
    def __init__(self, build: str | None = None, file: Path | None = None) -> None:
        listed = [*_read(file)] if file else []
        listed += [("build", build)] if build else []
        self._digests = [(_digest(token.encode()), scope) for scope, token in listed]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def scopes(self, token: bytes) -> set[str]:
        """The time taken depends on neither the length of a token nor which of them matches."""
        given = _digest(token)
        return {scope for known, scope in self._digests if hmac.compare_digest(known, given)}


class Gate:
    """Stands before every route. `read` allows GET, and `build` allows POST and PUT too."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self.app, self.tokens = app, tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers, reads = dict(scope["headers"]), scope.get("method") in ("GET", "HEAD")
        # Otherwise any page that a user visits could queue builds on their loopback server.
        if not reads and b"origin" in headers:
            return JSONResponse({"error": "a browser may not ask for builds"}, 403)
        if not self.tokens:
            return None
        if scope["path"] == "/healthz" and b"authorization" not in headers:
            # For load balancers, which have no token.
            return JSONResponse({"ok": True})
        scopes = self.tokens.scopes(_token(headers.get(b"authorization", b""), reads))
        if not scopes:
            scheme = "Bearer" if scope["path"].startswith("/v1/") else "Basic"
            cause = "the token is missing or wrong; set STOKER_TOKEN, or give it as the password"
            return JSONResponse(
                {"error": cause}, 401, {"WWW-Authenticate": f'{scheme} realm="stoker"'}
            )
        if not reads and "build" not in scopes:
            return JSONResponse(
                {"error": "the token may read, but not ask for builds or publish"}, 403
            )
        return None


def _token(header: bytes, reads: bool) -> bytes:
    scheme, _, value = header.partition(b" ")
    # A browser sends a password by itself, so that counts only for reading.
    if scheme.lower() == b"basic" and reads:
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""


def _digest(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()


def _read(path: Path) -> list[tuple[str, str]]:
    """Lines of `read TOKEN` or `build TOKEN`. An error never quotes one."""
    found = []
    for number, line in enumerate(read_typed(path, "the token file").splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if not words:
            continue
        if (
            len(words) != 2
            or words[0].lower() not in SCOPES
            or not re.fullmatch("[!-~]+", words[1])
        ):
            raise SettingError(f"line {number} of {path} is not `read TOKEN` or `build TOKEN`")
        found.append((words[0].lower(), words[1]))
    if not found:
        raise SettingError(f"the token file {path} has no tokens")
    return found
