"""Passed checks, shared through the server so that a new machine need not repeat them.

A verdict is about the very bytes of some code and the kernels that a CPU picks, so it holds
wherever those are the same, as it does in a home that is copied. It is taken only from a key whose
traces would be run. What is shared is the signature of its name, kept where a trace would be.
"""

import functools

from stoker._background.tasks import Task, runner
from stoker._errors import StokerError
from stoker._graph.model import Graph
from stoker._log import log
from stoker._protocol import signing
from stoker._protocol.messages import Variant
from stoker._settings import Settings
from stoker._supply.checks import verdicts
from stoker._supply.http import Client


def publish(settings: Settings, variant: Variant, graph: Graph) -> None:
    if settings.publish_key and settings.server and settings.policy != "offline":
        name = verdicts.name(variant, graph)
        work = functools.partial(
            _upload, Client(settings), name, settings.publish_key.vouch("verdict", name.encode())
        )
        runner.add(Task("publish", None, work, "the verdict of a check is being published"))
        runner.start()


def fetch(client: Client, variant: Variant, graph: Graph) -> None:
    """Into the home, if there is one. It waits for the network."""
    settings, name = client.settings, verdicts.name(variant, graph)
    keys = settings.public_keys
    if not (keys and settings.server) or verdicts.read(settings.home, variant, graph):
        return
    try:
        signatures = (client.trace(name, each) or b"" for each in client.traces(name))
        if any(signing.is_vouched("verdict", name.encode(), each, keys) for each in signatures):
            verdicts.write(settings.home, variant, graph, verdicts.Verdict())
    except StokerError as error:
        log.info("stoker: the server could not be asked for a verdict: %s", error)


def _upload(client: Client, name: str, signature: bytes) -> None:
    """If it fails, other machines check the code for themselves."""
    try:
        with runner.unforkable():
            _ = client.transport
        with runner.blocked():
            client.publish(name, signature)
    except StokerError as error:
        log.info("stoker: a verdict is not published: %s", error)
