"""Real servers, fresh processes and the check that native code ran."""

import collections
import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time

import httpx
import torch
from prometheus_client.parser import text_string_to_metric_families
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import stoker
from deploy.local import WITHOUT_SANDBOX, free_ports
from stoker._background.tasks import runner
from stoker._graph import codec
from stoker._graph.expr import Apply, Sym
from stoker._graph.model import Block, Graph, Node, Ref, Tensor
from stoker._kernels import passes
from stoker._protocol import key, messages, platform
from stoker._report import ledger
from stoker._store import Store
from stoker._supply import resolver
from stoker._targets.inductor import tuning
from stoker._tracing.scheduler import Snapshot


class Server:
    def __init__(
        self, home, *args, port=0, verify=True, python=(sys.executable, "-m", "stoker"), **env
    ):
        self.home = home
        home.mkdir(exist_ok=True)
        signs = WITHOUT_SANDBOX * ("--signing-key" in args)
        with open(home / "server.log", "a") as log:
            self.process = subprocess.Popen(
                [*python, "serve", "--port", str(port), *args, *signs],
                env={**os.environ, "STOKER_HOME": str(home), **env},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.url = self.process.stdout.readline().split()[-1]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=verify)
        self.http.get("/healthz")

    def health(self):
        return self.http.get("/healthz").json()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.wait()
        self.process.stdout.close()


def post(http, request):
    body = request if isinstance(request, bytes) else messages.encode_request(request)
    return http.post("/v1/builds", content=body)


def build(http, request):
    status = post(http, request).json()
    while status["state"] in ("queued", "running"):
        status = http.get(f"/v1/builds/{status['id']}?wait=20").json()
    return status


def scaling(factor):
    """A request that no other test makes, if the factor is new."""
    return request_for(graph_of(Node("aten.mul.Tensor", (Ref(0), factor))))


def compiler_script(folder, *lines):
    """A CXX that does something first."""
    path = folder / "cxx"
    path.write_text("\n".join(["#!/bin/sh", *lines, 'exec g++ "$@"\n']))
    path.chmod(0o755)
    return str(path)


def log_of(server, variant):
    """What a job printed. A stand-in compiler reports by appending to the file `log`."""
    return Store(server.home, 10**12).get(variant["notes"]["log"]).decode()


def stored_variant(store, data):
    parts = key.local_parts(data, "inductor", {})
    guards = (Apply("le", (Sym(0), 4096)),)
    blobs = {"library": store.put(data)}
    store.add(variant := messages.Variant(parts, "x86-64-v3", (), guards, blobs, {}, 1.0))
    return variant


def metrics(text):
    """Each sample's value, by its name and its labels' values."""
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def free_port():
    return free_ports(1)[0]


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def forget():
    """Become as a new process: no traces, no loaded code, no counts and no warnings given."""
    torch._dynamo.reset()
    for task in runner.tasks:
        task.cancel() if isinstance(task, Snapshot) else runner.cancel(task)
    for memory in (ledger.rows, ledger._lasting, resolver._shared, stoker._log.counts):
        memory.clear()
    stoker._log._warned.clear(), stoker._log._to_raise.clear()


def resolvers():
    """One for each graph that this process has, the oldest first."""
    return list(resolver._shared.values())


def generated_code(server):
    """The C++ of each of those graphs."""
    store = Store(server.home, 10**12)
    variants = (store.variants(each.parts.key)[0] for each in resolvers())
    return [store.get(variant.notes["cpp"]).decode() for variant in variants]


def kernels_called(hints=()):
    """The nodes that the last of those graphs is compiled as, by their operators' short names."""
    resolver, found = resolvers()[-1], collections.defaultdict(list)
    given = (resolver.variants.graph, hints, platform.host_platforms()[0], resolver.parts.options)
    for node in passes.optimise(*given, tuning).graph.body.nodes:
        found[node.op.removeprefix("kernel:").removeprefix("aten.").partition(".")[0]].append(node)
    return found


def native(function, options=None, **kwargs):
    """Compiled so that each call runs native code, or else raises."""
    options = {"policy": "sync", "strict": True, **(options or {})}
    return torch.compile(function, backend="stoker", options=options, **kwargs)


@contextlib.contextmanager
def only_native_calls():
    before = stoker.stats()
    yield
    after = stoker.stats()
    assert after.native_calls > before.native_calls, after
    assert after.eager_calls == before.eager_calls, after


def assert_native_equals_eager(function, *calls, **kwargs):
    compiled = native(function, **kwargs)
    for args in calls:
        with only_native_calls():
            torch.testing.assert_close(compiled(*args), function(*args), equal_nan=True)


def assert_same_story(story):
    """`story(compile)` yields values, which must be the same eagerly and natively."""

    def told(compile):
        torch.manual_seed(0)
        return [
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), value)
            for value in story(compile)
        ]

    expected = told(lambda function, **_: function)
    with only_native_calls():
        torch.testing.assert_close(told(native), expected, equal_nan=True)


def assert_as_accurate(actual, eager, exact):
    """For a whole model: the error against float64 is of the same order as eager's."""
    error, eager_error = ((t.double() - exact).abs().max().item() for t in (actual, eager))
    assert error <= 10 * eager_error, (error, eager_error)


def halving(name, slope):
    """Defines a custom operator, or redefines it, with a backward that multiplies by `slope`."""

    @torch.library.custom_op(f"stoker_tests::{name}", mutates_args=())
    def half(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    half.register_fake(lambda x: torch.empty_like(x))
    half.register_autograd(lambda _, grad: grad * slope)
    return half


def start_script(source, **env):
    preamble = "import json, torch\n"
    return subprocess.Popen(
        [sys.executable, "-c", preamble + textwrap.dedent(source)],
        env={**os.environ, **{name: str(value) for name, value in env.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=300):
    """The JSON on a script's last line."""
    try:
        out, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(out.splitlines()[-1])


def run_script(source, **env):
    return finish(start_script(source, **env))


def cli(*args, **env):
    return subprocess.run(
        [sys.executable, "-m", "stoker", *map(str, args)],
        env={**os.environ, **{name: str(value) for name, value in env.items()}},
        capture_output=True,
        text=True,
        timeout=300,
    )


def graph_of(*nodes):
    """A graph on one vector that returns its last node."""
    nodes = nodes or (Node("aten.sin.default", (Ref(0),)),)
    body = Block(1, nodes, (Ref(len(nodes)),))
    return Graph(codec.VERSION, "float32", (), (Tensor("float32", (4,), (1,)),), body, (None,))


def request_for(graph, hints=()):
    data = graph if isinstance(graph, bytes) else codec.pack(graph)
    parts = key.local_parts(data, "inductor", {})
    return messages.BuildRequest(parts, data, hints, platform.host_platforms()[0])


class Tagger(torch.nn.Module):
    """A packed LSTM, as people write it."""

    def __init__(self, features=384, hidden=128):
        super().__init__()
        self.lstm = torch.nn.LSTM(
            features, hidden, num_layers=2, dropout=0.1, batch_first=True, bidirectional=True
        )

    def forward(self, x, n, h0, c0):
        packed = pack_padded_sequence(x, n.cpu(), batch_first=True, enforce_sorted=False)
        out, (h, c) = self.lstm(packed, (h0, c0))
        return pad_packed_sequence(out, batch_first=True, total_length=n.max())[0], h, c


def tagger_inputs(time, lengths, features=384, hidden=128, dtype=torch.float32):
    h, c = (torch.randn(4, len(lengths), hidden, dtype=dtype) for _ in range(2))
    return torch.randn(len(lengths), time, features, dtype=dtype), torch.tensor(lengths), h, c


def resnet18():
    import transformers

    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    return transformers.ResNetForImageClassification(config)
