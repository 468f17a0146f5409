"""A trace that one machine has published serves another, if a key of that one's vouches for it."""

import contextlib
import itertools
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Server, cli, finish, forget, free_port, only_native_calls, until
from torch import nn

import stoker
from deploy.local import write_signing_key
from stoker import _settings
from stoker._protocol.signing import SIGNATURE_BYTES, Signer
from stoker._supply.checks import trials
from stoker._supply.http import Client
from stoker._tracing import saved
from stoker._tracing.scheduler import Snapshot

X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    place = tmp_path_factory.mktemp("team")
    keys = [write_signing_key(place / f"{name}.pem") for name in ("workers", "ci", "stranger")]
    with Server(place / "server", "--signing-key", place / "workers.pem") as own:
        own.keys, own.place = keys, place
        yield own


@pytest.fixture
def machine(team, tmp_path, monkeypatch):
    """Makes this process a new machine of the team's, and gives its home."""
    numbers = itertools.count()
    monkeypatch.setenv("STOKER_SERVER", team.url)
    monkeypatch.setenv("STOKER_PUBLIC_KEY", " ".join(team.keys[:2]))
    shutil.rmtree(team.home / "store/traces", ignore_errors=True)

    def become(key=None, home=None):
        forget()
        monkeypatch.setenv("STOKER_HOME", str(home := home or tmp_path / f"{next(numbers)}"))
        monkeypatch.setenv("STOKER_PUBLISH_KEY", str(team.place / f"{key}.pem") if key else "")
        return home

    return become


def served(function, *args, rounds=1):
    """What it took to make the call native."""
    run = stoker.compile(function)
    for _ in range(rounds):
        torch.testing.assert_close(run(*args), function(*args))
        stoker.wait(200)
    with only_native_calls():
        torch.testing.assert_close(run(*args), function(*args))
    return stoker.stats()


def published(team):
    """Without verdicts and lists of modules, which are no longer than a signature."""
    found = {path: path.read_bytes() for path in team.home.glob("store/traces/*/*")}
    return {path: data for path, data in found.items() if len(data) > SIGNATURE_BYTES}


def gain(x):
    return (x * 5.25).tanh()


def test_a_new_machine_traces_and_builds_nothing_and_keeps_what_it_got(machine, monkeypatch, team):
    machine("ci")
    first = served(gain, X)
    assert (first.traces, first.published_traces) == (1, 1)
    assert "the server has no trace of it for Python 3." in repr(first)
    home = machine()
    new = served(gain, X)
    assert (new.traces, new.builds, new.shared_traces, new.failures) == (0, 0, 1, 0)
    assert "shared_traces" in repr(new) and not new.graphs[0].reason
    machine(home=home)
    monkeypatch.setenv("STOKER_POLICY", "offline")
    with only_native_calls():
        torch.testing.assert_close(stoker.compile(gain)(X), gain(X))
    # A key that is withdrawn no longer vouches for the copy in the home.
    machine(home=home)
    monkeypatch.setenv("STOKER_PUBLIC_KEY", team.keys[0])
    assert served(gain, X).traces == 1


def test_without_the_keys_nothing_is_sent_or_asked_for(machine, team, monkeypatch):
    home = machine()
    assert served(gain, X).traces == 1 and not published(team)
    machine("ci", home)
    assert served(gain, X).traces == 0 and stoker.wait() and len(published(team)) == 1
    machine()
    monkeypatch.delenv("STOKER_PUBLIC_KEY")
    found = served(gain, X)
    assert (found.traces, found.shared_traces, found.graphs[0].reason) == (1, 0, None)


@pytest.mark.parametrize("key", ["ci", "stranger"])
def test_a_check_is_not_repeated_if_a_trusted_key_vouches_for_it(machine, monkeypatch, key):
    machine(key)
    served(gain, X)
    machine()
    checks, run = [], trials.run
    monkeypatch.setattr(trials, "run", lambda *args: checks.append(1) or run(*args))
    with pytest.warns(match="is refused") if key == "stranger" else contextlib.nullcontext():
        served(gain, X)
    assert bool(checks) == (key == "stranger")


def test_a_call_takes_a_trace_that_has_come_without_waiting_for_a_child(machine, monkeypatch):
    machine("ci")
    served(gain, X)
    home = machine()
    monkeypatch.setattr(Snapshot, "held", True)
    (run := stoker.compile(gain))(X)
    until(lambda: torch.allclose(run(X), gain(X)) and stoker.stats().native_calls)
    assert stoker.wait() and len([*home.glob("traces/*/*.shared")]) == 1
    assert (stoker.stats().traces, stoker.stats().shared_traces) == (0, 1)


class Printing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        print(end="")
        return self.inner(x)


def test_a_graph_break_and_a_backward_graph_come_too(machine):
    model, found = Printing(), []
    for key in ("ci", None):
        machine(key)
        served(model, X, rounds=2)
        with only_native_calls():
            found.append(torch.autograd.grad(stoker.compile(model)(X).sum(), model.inner[0].weight))
    assert (stoker.stats().traces, stoker.stats().builds, stoker.stats().shared_traces) == (0, 0, 2)
    torch.testing.assert_close(
        found, [torch.autograd.grad(model(X).sum(), model.inner[0].weight)] * 2
    )


def test_breaks_within_breaks_are_all_known_after_the_first_call(machine, monkeypatch):
    model = Printing()
    model.inner = Printing()
    model.inner.inner = Printing()
    machine("ci")
    served(model, X, rounds=4)
    home = machine()
    assert served(model, X, rounds=2).traces == 0
    machine(home=home)
    monkeypatch.setenv("STOKER_POLICY", "offline")
    with only_native_calls():
        torch.testing.assert_close(stoker.compile(model)(X), model(X))


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["unsigned", "stranger", "renamed", "changed", "damaged"])
def test_only_what_is_vouched_for_is_opened(machine, team, tmp_path, kind):
    [folder] = (machine("ci"), served(gain, X))[0].glob("traces/*")
    [(file, good)] = published(team).items()
    bad, path = pickle.dumps(Marks(tmp_path / "opened")), folder / "a.trace"
    ci, stranger = (Signer(team.place / f"{name}.pem") for name in ("ci", "stranger"))
    if kind == "damaged":
        file.write_bytes(good[:-1] + b"?")
    else:
        file.unlink()
        data = {
            "unsigned": bytes(64) + b"a.trace\n" + bad,
            "stranger": saved.sealed(path, bad, stranger),
            "renamed": saved.sealed(tmp_path / ("0" * 64) / path.name, bad, ci),
            "changed": good[:64] + b"a.trace\n" + bad,
        }
        Client(_settings.read()).publish(folder.name, data[kind])
    machine()
    with pytest.warns(match="is refused") if kind != "damaged" else contextlib.nullcontext():
        found = served(gain, X)
    assert (found.traces, found.shared_traces) == (1, 0) and not (tmp_path / "opened").exists()
    assert ("damaged" if kind == "damaged" else "no key in") in found.graphs[0].reason


def test_its_guards_decide(machine):
    machine("ci"), served(gain, X), machine()
    found = served(gain, X.double())
    assert found.traces == 1 and "`x.dtype` changed from" in found.graphs[0].reason


def test_a_server_that_is_down_is_a_miss_with_a_reason(machine, monkeypatch):
    machine("ci")
    monkeypatch.setenv("STOKER_SERVER", f"127.0.0.1:{free_port()}")
    with pytest.warns() as warned:
        torch.testing.assert_close(stoker.compile(gain)(X), gain(X))
        assert not stoker.wait(60)
    assert stoker.stats().traces == 1 and "could not be asked for a trace" in repr(stoker.stats())
    assert any("is not published" in str(each.message) for each in warned)


class Configured(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.names = str(folder), ["a", str(folder)]
        self.register_buffer("secret", torch.full((4,), 1234.5678))

    def forward(self, x):
        is_set = os.environ.get("API_WORD") != "none" and self.folder != "" and self.names != []
        return x * self.secret if is_set else -x


def test_no_values_or_paths_go_with_a_trace(machine, team, tmp_path, monkeypatch):
    monkeypatch.setenv("API_WORD", "hunter")
    machine("ci"), served(model := Configured(tmp_path), X)
    [data] = published(team).values()
    secrets = (b"hunter", tmp_path.name.encode(), model.secret.numpy().tobytes()[:4])
    folders = (os.path.dirname(each.__file__) for each in (torch, stoker, sys.modules[__name__]))
    assert not [each for each in (*secrets, *map(os.fsencode, folders)) if each in data]
    machine()
    assert served(model, X).traces == 0
    machine(), monkeypatch.setenv("API_WORD", "none")
    assert served(model, X).traces == 1


@pytest.mark.parametrize("kind", ["made of a variable", "a variable", "a path"])
def test_a_trace_that_would_give_them_away_stays_here(machine, team, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("API_WORD", word := "correct-horse"[::-1])
    held = word if kind == "a variable" else str(tmp_path)

    def labelled(x):
        is_made = kind == "made of a variable"
        return x * 3, os.environ["API_WORD"].upper() if is_made else held.strip()

    machine("ci")
    with pytest.warns(match="is not published: it holds .*(API_WORD|a path)"):
        run = stoker.compile(labelled, options={"policy": "sync"})
        assert run(X)[1] == labelled(X)[1] and stoker.wait(60)
    assert stoker.stats().native_calls == 1 and not published(team)


def test_a_label_that_newer_torch_joins_at_each_call_is_not_given_away(machine, team, tmp_path):
    held = str(tmp_path)
    machine("ci")
    run = stoker.compile(lambda x: (x * 3, held + "!"), options={"policy": "sync"})
    assert run(X)[1] == held + "!" and stoker.wait(60) and stoker.stats().native_calls == 1
    assert not [data for data in published(team).values() if tmp_path.name.encode() in data]


APP = """
import json, layers, stoker, torch
run, x = stoker.compile(model := layers.Net()), torch.ones(2, 4)
with torch.no_grad():
    run(x), stoker.wait(), torch.testing.assert_close(run(x), model(x))
found = stoker.stats()
print(json.dumps([found.traces, found.builds, found.graphs[0].state, found.graphs[0].reason]))
"""
LAYERS = """
import torch
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(4, 7)
    def forward(self, x): return super().forward(x).sin()
"""


@pytest.mark.slow
def test_stoker_run_publishes_for_another_install_path(machine, tmp_path):
    def installed(name, layers=LAYERS):
        (place := tmp_path / name).mkdir()
        (place / "layers.py").write_text(layers), (place / "app.py").write_text(APP)
        return place / "app.py"

    def on_a_new_machine(app):
        machine()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return finish(subprocess.Popen([sys.executable, app], **pipes))

    machine("ci")
    assert cli("run", installed("ci")).returncode == 0
    assert on_a_new_machine(installed("production")) == [0, 0, "native", None]
    traces, builds, _, reason = on_a_new_machine(installed("edited", LAYERS + "EDITED = 1\n"))
    assert (traces, builds) == (1, 0) and "other sources" in reason


@given(st.binary(max_size=200), st.data())
def test_a_seal_covers_every_byte(team, data, draw):
    key, path = Signer(team.place / "ci.pem"), team.place / ("a" * 64) / "b.trace"
    sealed = bytearray(saved.sealed(path, data, key))
    assert saved.unsealed(path.parent, bytes(sealed), team.keys) == ("b.trace", data)
    assert saved.unsealed(path.parent, bytes(sealed), ()) is None
    sealed[draw.draw(st.integers(0, len(sealed) - 1))] ^= draw.draw(st.integers(1, 255))
    assert saved.unsealed(path.parent, bytes(sealed), team.keys) is None
    assert saved.unsealed(path.parent, data, team.keys) is None
