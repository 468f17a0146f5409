"""One HTTP exchange with a server, through the environment's proxy and any redirects.

No connection outlives its request, so a forked child shares none with its parent.
"""

import contextlib

# The first connection would import this, and a fork at that moment could hang the child.
import encodings.idna  # noqa: F401
import functools
import importlib.metadata
import io
import ipaddress
import ssl
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import urllib3
from urllib3.connection import HTTPConnection
from urllib3.exceptions import HTTPError, InvalidHeader, ProxyError
from urllib3.util import Url, parse_url

from stoker._errors import BuildError, UnreachableError, describe
from stoker._paths import why_unreadable
from stoker._protocol import messages
from stoker._settings import PORT, Settings
from stoker._supply import embedded

_MAX_REDIRECTS = 5
# OpenSSL's numbers for the faults that only its strict mode, which Python 3.13 turns on, refuses.
_ONLY_IF_STRICT = range(79, 95)
_AGENT = "stoker"
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    _AGENT += f"/{importlib.metadata.version('stoker')}"


class Answer(NamedTuple):
    status: int
    data: bytes
    retry_after: float
    location: str | None


class Transport:
    def __init__(self, settings: Settings, name: str, start: bool) -> None:
        self.settings, self.name, self.start = settings, name, start

    def exchange(self, method: str, path: str, body: bytes | None, timeout: float) -> Answer:
        headers = {"User-Agent": _AGENT}
        if body is not None:
            headers["Content-Type"] = "application/octet-stream"
            headers["Content-Length"] = str(len(body))
        if self.settings.server is None:
            with self._reaching(), self._embedded(timeout) as pool:
                return _send(pool, method, path, body, headers, timeout)
        if self.settings.token:
            headers["Authorization"] = f"Bearer {self.settings.token}"
        url = self.settings.server + path
        for _ in range(_MAX_REDIRECTS + 1):
            with self._reaching(url), self._manager(place := parse_url(url)) as manager:
                answer = _send(manager, method, url, body, headers, timeout)
                if not answer.location:
                    return answer
                new = parse_url(url := urljoin(url, answer.location))
            if new.scheme not in (place.scheme, "https"):
                raise BuildError(
                    f"{self.name} redirects to {new.scheme}://{new.netloc}, which has no TLS"
                )
            if new.host != place.host or (new.port != place.port and new.scheme == place.scheme):
                headers.pop("Authorization", None)
        raise BuildError(
            f"{self.name} redirects more than {_MAX_REDIRECTS} times; set STOKER_SERVER to its"
            " final address, or correct the proxy in front of it"
        )

    def _embedded(self, timeout: float) -> urllib3.HTTPConnectionPool:
        settings, start = self.settings, self.start

        class Local(HTTPConnection):
            def connect(self) -> None:
                self.sock = embedded.connect(settings, timeout, start)

        pool = urllib3.HTTPConnectionPool("localhost")
        pool.ConnectionCls = Local
        return pool

    def _manager(self, url: Url) -> urllib3.PoolManager:
        proxy = _proxy_for(url)
        secure = "https" in (url.scheme, proxy and proxy.scheme)
        context = _tls(self.settings.ca_file) if secure else None
        if proxy is None:
            return urllib3.PoolManager(ssl_context=context)
        if proxy.scheme not in ("http", "https"):
            raise UnreachableError(
                f"{self.name} lies behind a {proxy.scheme} proxy, and stoker can use only an HTTP"
                f" proxy; add {url.host} to NO_PROXY"
            )
        return urllib3.ProxyManager(
            f"{proxy.scheme}://{proxy.netloc}",
            proxy_headers=urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth)),
            proxy_ssl_context=context,
            ssl_context=context if url.scheme == "https" else None,
        )

    @contextlib.contextmanager
    def _reaching(self, url: str = "") -> Iterator[None]:
        try:
            yield
        except (HTTPError, OSError) as error:
            cause = _root_of(error)
            advice = self._advice(cause, url, isinstance(error, ProxyError))
            raise UnreachableError(
                f"{self.name} cannot be reached ({describe(cause)}); {advice}"
            ) from None

    def _advice(self, cause: BaseException, url: str, at_proxy: bool) -> str:
        if isinstance(cause, ssl.SSLCertVerificationError):
            if cause.verify_code in _ONLY_IF_STRICT:
                return (
                    "Python 3.13 and later refuse such a certificate, so issue it again. An"
                    " authority needs basicConstraints=critical,CA:TRUE and"
                    " keyUsage=critical,keyCertSign"
                )
            return "STOKER_CA_FILE has to hold the authority that signed for this host's name"
        if not url:
            return "`stoker doctor` says more"
        if at_proxy:
            scheme, host = url.partition(":")[0].upper(), parse_url(url).host
            return f"correct {scheme}_PROXY, or add {host} to NO_PROXY"
        if url.startswith("http:") and parse_url(url).port is None:
            return f"an http:// address without a port means port 80, and stoker's own is {PORT}"
        return "start it, or correct STOKER_SERVER"


def _send(
    pool: Any, method: str, url: str, body: bytes | None, headers: dict[str, str], timeout: float
) -> Answer:
    options = {"retries": False, "redirect": False, "preload_content": False, "timeout": timeout}
    # As a file it goes in blocks, so that the timeout is for each of them and not for all.
    blocks = None if body is None else io.BytesIO(body)
    with pool.urlopen(method, url, body=blocks, headers=headers, **options) as response:
        try:
            seconds = urllib3.Retry().get_retry_after(response) or 0
        except InvalidHeader:
            seconds = 0
        data, location = response.read(messages.MAX_BLOB), response.get_redirect_location()
        return Answer(response.status, data, seconds, location or None)


def _proxy_for(url: Url) -> Url | None:
    proxies, host = getproxies_environment(), str(url.host).strip("[]")
    proxy = proxies.get(str(url.scheme), "").strip()
    if not proxy or any(proxy_bypass_environment(name, proxies) for name in (host, url.netloc)):
        return None
    # The standard library knows names and their endings, but no range such as 10.0.0.0/8.
    for entry in proxies.get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    try:
        return parse_url(proxy if "://" in proxy else f"http://{proxy}")
    except HTTPError:
        # urllib3's message would quote the password.
        raise UnreachableError(f"{str(url.scheme).upper()}_PROXY is not a URL") from None


def _root_of(error: BaseException) -> BaseException:
    """urllib3's own errors quote an object's address, and so differ at each attempt."""
    while isinstance(error, HTTPError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


@functools.cache
def _tls(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        is_malformed = isinstance(error, ssl.SSLError)
        reason = "holds no certificate in PEM" if is_malformed else why_unreadable(error)
        raise UnreachableError(f"STOKER_CA_FILE {ca_file} {reason}") from None
