"""Settings, from the environment and from `options`."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs

from stoker import _log
from stoker._choices import choice, switch
from stoker._errors import SettingError
from stoker._paths import fixed
from stoker._protocol import options as build_options
from stoker._protocol import signing
from stoker._protocol.platform import PLATFORMS
from stoker._units import parse_size

POLICIES = ("async", "sync", "offline", "off")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_REPLAYING = ("reduce-overhead", "max-autotune")
_RUNTIME_OPTIONS = ("policy", "strict", "verify", "target", "tolerance")
# The error that each precision may have by default. docs/performance.md has what models reach.
_TOLERANCE, _INT4_TOLERANCE = 0.1, 0.4
# The options that leave weights as they are.
UNFROZEN = {"freeze": False, "freezing": False, "precision": "full"}
PORT = 7311


@dataclass(frozen=True)
class Settings:
    server: str | None
    token: str | None
    ca_file: str | None
    public_keys: tuple[str, ...]
    publish_key: signing.Signer | None
    home: Path
    max_size: int
    policy: str
    strict: bool
    # None, the default, checks each variant once for each home.
    verify: bool | None
    target: str
    target_chosen: bool
    # Whether calls on a GPU are recorded as CUDA graphs.
    replays: bool
    platforms: tuple[str, ...]
    predict: tuple[str, ...]
    # What the user allows. `rounding` is what is left of that for one graph.
    precision: str
    given_tolerance: float | None
    # The options that shape native code, which are part of the key.
    build: tuple[tuple[str, build_options.Value], ...]

    @property
    def freezes(self) -> bool:
        return ("freeze", True) in self.build

    @property
    def waits(self) -> bool:
        """Whether a call waits for what this process can do by itself, such as a trace."""
        return self.policy == "sync" or (self.policy == "offline" and self.strict)

    @property
    def rounding(self) -> str:
        return str(dict(self.build).get("precision", "full"))

    @property
    def tolerance(self) -> float:
        usual = _INT4_TOLERANCE if self.rounding == "int4" else _TOLERANCE
        return usual if self.given_tolerance is None else self.given_tolerance

    @property
    def of_the_store(self) -> dict[str, str]:
        """As the environment of a program that is to use the same home."""
        return {"STOKER_HOME": str(self.home), "STOKER_MAX_SIZE": f"{self.max_size}B"}

    def unfrozen(self) -> "Settings":
        kept = (item for item in self.build if item[0] not in ("freeze", "precision"))
        return replace(self, build=tuple(kept))

    def stepped_up(self) -> "Settings":
        order = build_options.PRECISIONS
        build = {**dict(self.build), "precision": order[order.index(self.rounding) - 1]}
        return replace(self, build=tuple(build_options.normalise(build).items()))

    def __repr__(self) -> str:
        return f"Settings(server={self.server!r}, home={str(self.home)!r}, policy={self.policy!r})"


_OFF = Settings(
    server=None,
    token=None,
    ca_file=None,
    verify=None,
    strict=False,
    target_chosen=False,
    replays=False,
    public_keys=(),
    publish_key=None,
    platforms=(),
    predict=(),
    build=(),
    home=Path(os.devnull),
    max_size=0,
    policy="off",
    target="inductor",
    precision="full",
    given_tolerance=None,
)


def for_running(options: Mapping[str, object] | None, mode: str | None = None) -> Settings:
    """The policy `off` is the way out of any trouble, so nothing else may stand in its way."""
    try:
        return read(options, mode)
    except (SettingError, OSError):
        policies = _env("STOKER_POLICY"), (options or {}).get("policy")
        if "off" not in (str(policy).strip().lower() for policy in policies):
            raise
        return _OFF


def read(options: Mapping[str, object] | None = None, mode: str | None = None) -> Settings:
    """Options beat the environment, except for the kill switch STOKER_POLICY=off."""
    given = dict(options or {})
    if mode is not None:
        given["mode"] = mode

    def pick(name: str, default: object) -> tuple[str, object]:
        if name in given:
            return f"option {name!r}", given.pop(name)
        variable = f"STOKER_{name.upper()}"
        return variable, _env(variable) or default

    policy = choice(*pick("policy", "async"), POLICIES)
    if (_env("STOKER_POLICY") or "").lower() == "off":
        policy = "off"
    strict, (verify_name, verify) = switch(*pick("strict", False)), pick("verify", None)
    target_chosen = "target" in given or bool(_env("STOKER_TARGET"))
    target = choice(*pick("target", "inductor"), build_options.TARGETS)
    if level := _env("STOKER_LOG"):
        _log.set_level(choice("STOKER_LOG", level, _LOG_LEVELS))
    if build_options.refuses_freeze(given):
        given.setdefault("precision", "full")
    precision = build_options.precision(*pick("precision", "full"))
    tolerance = _tolerance(given.pop("tolerance")) if "tolerance" in given else None
    build = build_options.normalise({**given, "precision": precision}, also=_RUNTIME_OPTIONS)
    home = fixed(_env("STOKER_HOME") or platformdirs.user_cache_dir("stoker"))
    ca_file = _env("STOKER_CA_FILE")
    return Settings(
        server=_server(),
        token=_token(),
        ca_file=ca_file and str(fixed(ca_file)),
        public_keys=public_keys(),
        publish_key=publish_key(),
        home=home,
        max_size=parse_size("STOKER_MAX_SIZE", _env("STOKER_MAX_SIZE") or "10GB"),
        policy=policy,
        strict=strict,
        verify=None if verify is None else switch(verify_name, verify),
        target=target,
        target_chosen=target_chosen,
        replays=given.get("mode") in _REPLAYING or bool(given.get("triton.cudagraphs")),
        platforms=platforms("STOKER_PLATFORM", _env("STOKER_PLATFORM") or ""),
        predict=_hardware(_env("STOKER_PREDICT") or "", home),
        precision=precision,
        given_tolerance=tolerance,
        # They all steer Inductor, so they would only split another target's keys.
        build=tuple(build.items()) if target == "inductor" else (),
    )


def public_keys() -> tuple[str, ...]:
    return signing.public_keys(given) if (given := _env("STOKER_PUBLIC_KEY")) else ()


def publish_key() -> signing.Signer | None:
    return signing.publish_key(given) if (given := _env("STOKER_PUBLISH_KEY")) else None


def platforms(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    levels = given.replace(",", " ").split() if isinstance(given, str) else given
    return tuple(choice(name, level, PLATFORMS) for level in levels)


def listed(given: Iterable[str]) -> list[str]:
    """Each may be several, with commas between."""
    return [name.strip() for each in given for name in each.split(",") if name.strip()]


def _hardware(given: str, home: Path) -> tuple[str, ...]:
    is_file = re.compile(r"/|\.(json|toml)$", re.IGNORECASE).search
    names = [str(fixed(name)) if is_file(name) else name for name in listed([given])]
    if names:
        from stoker._hardware import catalogue

        for name in names:
            catalogue.find(name, home)
    return tuple(names)


def _env(name: str) -> str | None:
    """Without the quotes that `docker --env-file` leaves around a value."""
    value = os.environ.get(name, "").strip()
    return re.sub(r"""(?s)^(["'])(.*)\1$""", r"\2", value).strip() or None


def _tolerance(value: object) -> float:
    with contextlib.suppress(ValueError):
        if (number := float(str(value))) >= 0:
            return number
    raise SettingError(f"option 'tolerance' is {value!r:.80}; give a number from 0 up, such as 0.1")


def _token() -> str | None:
    token = os.environ.get("STOKER_TOKEN", "").strip() or None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise SettingError("STOKER_TOKEN may hold only printable ASCII, without spaces")
    return token


def _server() -> str | None:
    given = _env("STOKER_SERVER")
    if given is None:
        return None
    if "@" in given:
        raise SettingError("STOKER_SERVER may not hold credentials; use STOKER_TOKEN")
    is_bare = "://" not in given
    with contextlib.suppress(ValueError):
        url = urlsplit(f"http://{given}" if is_bare else given)
        # Such as http:/builder or https//builder, which would pass for a host and a path.
        mangled = re.search(
            r"(?i)^h?t+p+s?($|[:;]/|/|[:;]\D)|:/|//", url.netloc + url.path.rstrip("/")
        )
        known = url.scheme in ("http", "https") and url.hostname and url.port != 0
        if known and not mangled and re.fullmatch(r"[!-~]+", given):
            # With a scheme the port is that scheme's, as it is for a proxy in front of a server.
            port = f":{PORT}" * (is_bare and url.port is None)
            return f"{url.scheme}://{url.netloc.rstrip(':')}{port}{url.path.rstrip('/')}"
    raise SettingError(f"STOKER_SERVER is {given!r}; give a URL such as http://localhost:{PORT}")
