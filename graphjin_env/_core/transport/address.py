"""Where a request goes and what it carries: the URL, the proxy, the headers, and which of them are secret."""

from __future__ import annotations

import base64
import contextlib
import copy
import ipaddress
import re
import urllib.request
from collections.abc import Iterable, Mapping
from urllib.parse import SplitResult, quote, unquote, urlsplit

from ...errors import InvalidRequest
from .. import __version__

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_DEFAULT_HEADERS = {
    "user-agent": f"graphjin-env/{__version__}",
    "accept": "application/json",
    "accept-encoding": "identity",
}
_PUBLIC_HEADERS = (*_DEFAULT_HEADERS, "connection", "host", "x-user-id", "x-user-role")
_URL_SAFE = "/%:@!$&'()*+,;=?"


class Address:
    """A base URL and its headers. `url` is the form that may be shown: it has no password and no query.

    `secrets` are other credentials that its requests carry.
    """

    def __init__(self, url: str, headers: Mapping[str, str] | None = None, secrets: Iterable[str] = ()) -> None:
        parts = _split(url, "the URL")
        self.tls = parts.scheme == "https"
        self.host, self.port = _host_and_port(parts)
        bracketed = f"[{self.host}]" if ":" in self.host else self.host
        self.authority = f"{bracketed}:{self.port}"
        netloc = self.authority if parts.port else bracketed
        prefix = quote(parts.path.rstrip("/"), _URL_SAFE)
        self.url = f"{parts.scheme}://{netloc}{prefix}"
        self._query = "?" + quote(parts.query, _URL_SAFE) if parts.query else ""

        own = {**_basic_auth("authorization", parts), **checked_headers(headers)}
        proxy = _proxy_for(parts.scheme, self.host, self.authority)
        self.proxy = _host_and_port(proxy) if proxy else None
        self.proxy_headers = _basic_auth("proxy-authorization", proxy) if proxy else {}
        self.headers = {"host": netloc, **_DEFAULT_HEADERS, **own}
        self._base = prefix
        if proxy and not self.tls:  # without a tunnel the proxy reads the request itself
            self._base = self.url
            self.headers |= self.proxy_headers

        self._secrets = {unquote(parts.password or ""), *(pair.partition("=")[2] for pair in parts.query.split("&"))}
        self._secrets |= _secrets_in(own | self.proxy_headers) | set(secrets)

    def with_headers(self, headers: Mapping[str, str]) -> Address:
        other, headers = copy.copy(self), checked_headers(headers)
        other.headers, other._secrets = self.headers | headers, self._secrets | _secrets_in(headers)
        return other

    @property
    def credentials(self) -> dict[str, str]:
        """The Authorization header, if it has one."""
        return {name: value for name, value in self.headers.items() if name == "authorization"}

    def target(self, path: str) -> str:
        return (self._base + path or "/") + self._query

    def redact(self, text: str) -> str:
        """Hide our credentials in a peer's text. Proxies and providers echo them in their errors."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) >= 4:
                text = text.replace(secret, "***")
        return text


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """The headers with lower-case names, so that merging two sets leaves one value for each."""
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise InvalidRequest("a header's name must be one word, such as Authorization")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise InvalidRequest(f"the value of the header {name} must be one line of Latin-1 text")
    return {name.lower(): value for name, value in (headers or {}).items()}


def _secrets_in(headers: Mapping[str, str]) -> set[str]:
    return {value.rpartition(" ")[2] for name, value in headers.items() if name not in _PUBLIC_HEADERS}


def _split(url: str, what: str) -> SplitResult:
    try:
        url = url.strip()
        parts = urlsplit(url if "://" in url else "http://" + url)
        host, _ = _host_and_port(parts)
        if parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and "@" not in parts.path:
            return parts
    except (AttributeError, TypeError, ValueError):
        pass
    # The text is not repeated: in a URL that cannot be parsed, the password cannot be found and hidden.
    raise InvalidRequest(f"{what} is not of the form [http[s]://][user:password@]host[:port][/prefix]")


def _host_and_port(parts: SplitResult) -> tuple[str, int]:
    return (parts.hostname or "").encode("idna").decode(), parts.port or (443 if parts.scheme == "https" else 80)


def _basic_auth(header: str, parts: SplitResult) -> dict[str, str]:
    if not (parts.username or parts.password):
        return {}
    pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
    return {header: "Basic " + base64.b64encode(pair.encode()).decode()}


def _proxy_for(scheme: str, host: str, authority: str) -> SplitResult | None:
    if is_loopback(host):
        return None
    proxies = urllib.request.getproxies()
    url = proxies.get(scheme) or proxies.get("all")
    if not url or urllib.request.proxy_bypass(authority) or _is_in_ranges(host, proxies.get("no", "")):
        return None
    proxy = _split(url, f"the proxy for {scheme}")
    if proxy.scheme != "http":
        raise InvalidRequest(f"the proxy for {scheme} must be an http:// one, or list {host} in no_proxy")
    return proxy


def _is_in_ranges(host: str, no_proxy: str) -> bool:
    """Whether the host is an address within one of the list's CIDR ranges. A name is not looked up."""
    for entry in no_proxy.split(","):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
