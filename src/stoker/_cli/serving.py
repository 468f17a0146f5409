"""`stoker serve` and `stoker worker`."""

import ipaddress
import logging
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoker import _log, _settings
from stoker._cli import options
from stoker._cli.options import Place
from stoker._errors import SettingError, StokerError, needs_extra
from stoker._protocol import gpus, platform, signing
from stoker._store import Store, open_store
from stoker._units import parse_size

if TYPE_CHECKING:
    from stoker._worker.broker import Broker
    from stoker._worker.builder import Builder

_BROKER = typer.Option(envvar="STOKER_BROKER", help="Valkey, as redis://HOST:PORT.")
Slots = Annotated[int | None, typer.Option("--jobs", min=1, help="Builds at once; one a core.")]
Timeout = Annotated[int, typer.Option(min=1, help="Seconds that a build may take.")]
Memory = Annotated[str, typer.Option(help="Memory that a build may take.")]
Output = Annotated[str, typer.Option(help="What a build may write.")]
SigningKey = Annotated[
    Path | None, typer.Option(parser=options.path, help="An Ed25519 key in PEM, to sign builds.")
]
NoSandbox = Annotated[
    bool, typer.Option("--no-sandbox", help="Let builds do all that this user can.")
]
Gpus = Annotated[
    list[str] | None,
    typer.Option(
        "--gpu", metavar="CAPABILITY", help="Also build for such GPUs, as 9.0, without having one."
    ),
]


def serve(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 picks a free one.")
    ] = _settings.PORT,
    token_file: Annotated[
        Path | None,
        typer.Option(parser=options.path, help="Lines of `read TOKEN` or `build TOKEN`."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(parser=options.path, help="A certificate chain in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(parser=options.path, help="Its private key in PEM.")
    ] = None,
    place: Place = None,
    broker: Annotated[str | None, _BROKER] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Jobs that may wait.")] = 1000,
    slots: Slots = None,
    timeout: Timeout = 900,
    max_memory: Memory = "8GB",
    max_output: Output = "1GB",
    signing_key: SigningKey = None,
    no_sandbox: NoSandbox = False,
    capabilities: Gpus = None,
) -> None:
    """Run a compile server for a team. STOKER_TOKEN, if set, is a token that may build.

    With --broker it keeps no state, and leaves the builds to `stoker worker`.
    """
    from stoker._server import serve as server
    from stoker._server.access import Tokens
    from stoker._server.jobs import Jobs, LocalJobs

    settings = _settings.read()
    tokens = Tokens(settings.token, token_file)
    if tls_key and not tls_cert:
        raise SettingError("--tls-key needs --tls-cert")
    if tls_cert:
        server.check_certificate(tls_cert, tls_key)
    absent = () if broker else _absent_gpus(capabilities)
    listener = _listen(host, port, bool(tokens))
    store = _opened(place, broker, settings)
    jobs: Jobs
    if broker:
        for option in context.command.params:
            own = option.name in ("slots", "timeout", "max_memory", "max_output", "signing_key")
            own |= option.name in ("no_sandbox", "capabilities")
            if own and context.params[str(option.name)] not in (option.default, (), []):
                raise SettingError(f"with --broker, give {option.opts[0]} to `stoker worker`")
        shared = _broker(broker)
        from stoker._server.cluster import ClusterJobs

        jobs = ClusterJobs(shared, max_queue)
    else:
        limits, secrets = (timeout, max_memory, max_output), (token_file, tls_cert, tls_key)
        builder = _builder(store, slots, *limits, signing_key, no_sandbox, absent, secrets=secrets)
        jobs = LocalJobs(builder, max_queue)
    address, port = listener.getsockname()[:2]
    if not tls_cert and not ipaddress.ip_address(address).is_loopback:
        _log.event("no TLS", logging.WARNING, reason="tokens and graphs can be read on the way")
    shown = f"[{address}]" if listener.family == socket.AF_INET6 else address
    typer.echo(f"stoker is serving on http{'s' * bool(tls_cert)}://{shown}:{port}")
    server.serve(listener, jobs, store, tokens, (tls_cert, tls_key))


def worker(
    broker: Annotated[str, _BROKER],
    place: Place = None,
    levels: Annotated[
        list[str] | None,
        typer.Option("--platform", help="Build only for these CPU levels; by default for all."),
    ] = None,
    slots: Slots = None,
    timeout: Timeout = 900,
    max_memory: Memory = "8GB",
    max_output: Output = "1GB",
    signing_key: SigningKey = None,
    no_sandbox: NoSandbox = False,
    capabilities: Gpus = None,
) -> None:
    """Build the jobs of servers that have the same --broker and --store."""
    settings = _settings.read()
    if reason := platform.why_not_here():
        raise StokerError(reason)
    platforms = _settings.platforms("--platform", ",".join(levels or ()))
    for level in platforms:
        if not platform.same_architecture(level):
            raise SettingError(f"a {platform.system()} worker cannot build for {level}")
    absent = _absent_gpus(capabilities)
    store, shared = _opened(place, broker, settings), _broker(broker)
    limits = (timeout, max_memory, max_output)
    builder = _builder(store, slots, *limits, signing_key, no_sandbox, absent, platforms)
    from stoker._worker import service

    service.work(
        shared,
        builder,
        lambda offer: typer.echo(
            f"stoker is building for {', '.join(offer.platforms + offer.gpus)}"
        ),
    )


def _absent_gpus(typed: list[str] | None) -> tuple[str, ...]:
    found = gpus.capabilities("--gpu", ",".join(typed)) if typed else ()
    if found and (lack := gpus.lack(tunes=False)):
        raise SettingError(f"--gpu needs {lack}")
    return found


def _listen(host: str, port: int, has_tokens: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, 0, socket.SOCK_STREAM)[0]
        if not has_tokens and not ipaddress.ip_address(address[0]).is_loopback:
            raise SettingError(
                f"{host} is beyond loopback, so it needs a token: set STOKER_TOKEN or --token-file"
            )
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise StokerError(f"cannot listen on {host} port {port}: {error}") from None


def _opened(place: str | None, broker: str | None, settings: _settings.Settings) -> Store:
    if broker and not place:
        raise SettingError(
            "--broker needs --store: a folder or a bucket that all the machines share"
        )
    _log.as_events()
    store = open_store(place or settings.home, settings.max_size)
    # A wrong bucket or key shows now, and not at the first client.
    store.variants("0" * 64)
    return store


def _broker(url: str) -> "Broker":
    with needs_extra("cluster", "--broker"):
        from stoker._worker.broker import Broker
    broker = Broker(url)
    broker.check()
    return broker


def _builder(
    store: Store,
    slots: int | None,
    timeout: int,
    memory: str,
    output: str,
    signing_key: Path | None,
    no_sandbox: bool,
    absent: tuple[str, ...],
    platforms: tuple[str, ...] = (),
    secrets: tuple[Path | None, ...] = (),
) -> "Builder":
    from stoker._worker.builder import Builder, default_slots
    from stoker._worker.limits import Limits

    sizes = parse_size("--max-memory", memory), parse_size("--max-output", output)
    signer = signing.Signer(signing_key) if signing_key else None
    if signer:
        _log.event("signing", public_key=signer.public_key)
    slots, limits = slots or default_slots(sizes[0]), Limits(timeout, *sizes)
    closed = [path.absolute() for path in (signing_key, *secrets) if path]
    return Builder(store, slots, limits, signer, platforms, not no_sandbox, closed, absent)
