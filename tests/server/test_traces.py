"""Shared traces, as the server and the store see them: bytes under a name."""

import json
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Server, cli, metrics, stored_variant

import stoker
from stoker import _settings
from stoker._protocol.key import digest
from stoker._protocol.messages import MAX_TRACE, MAX_TRACES
from stoker._store import Store, archive, traces
from stoker._supply.http import Client

NAME, OTHER = "a" * 64, "b" * 64


@pytest.fixture
def name(request):
    return digest(request.node.name.encode())


def test_what_is_published_is_listed_newest_first_and_counted(server, name):
    client, before = Client(_settings.read()), metrics(server.http.get("/metrics").text)
    assert client.traces(name) == []
    published = [b"", os.urandom(MAX_TRACE), b"third"]
    for data in (*published, b""):
        client.publish(name, data)
    assert [client.trace(name, id) for id in client.traces(name)] == published[::-1]
    assert client.traces(name) == [*map(digest, published[::-1])]
    assert client.trace(OTHER, digest(b"third")) is None
    after = metrics(server.http.get("/metrics").text)
    expected = {"traces_published": 4, "traces_served": 3, "trace_misses": 1}
    for metric, more in expected.items():
        assert after[f"stoker_{metric}_total"] - before[f"stoker_{metric}_total"] == more
    shown = re.search(r'id="traces-served">(\d+)<', server.http.get("/").text)
    assert int(shown[1]) == after["stoker_traces_served_total"]


def test_a_bad_trace_is_refused_with_its_cause(server, name):
    client = Client(_settings.read())
    with pytest.raises(stoker.StokerError, match="413: the body is larger than 16777216"):
        client.publish(name, bytes(MAX_TRACE + 1))
    for path, status in [(f"{name}/{OTHER}", 422), (f"{name}/x", 400), (f"{'A' * 64}/{name}", 400)]:
        assert server.http.put(f"/v1/traces/{path}", content=b"x").status_code == status
    assert client.traces(name) == []


@pytest.mark.parametrize("read_first", [False, True])
def test_a_damaged_trace_is_a_miss_until_it_is_published_again(server, name, read_first):
    client, id = Client(_settings.read()), digest(b"trace")
    client.publish(name, b"trace")
    next(server.home.glob(f"store/traces/{name}/*")).write_bytes(b"tracf")
    if read_first:
        assert (client.trace(name, id), client.traces(name)) == (None, [])
    client.publish(name, b"trace")
    assert (client.trace(name, id), client.traces(name)) == (b"trace", [id])


def test_publishing_needs_a_build_token_and_a_store_that_takes_it(tmp_path):
    (tokens := tmp_path / "tokens").write_text("read r\nbuild b\n")
    with Server(tmp_path / "server", "--token-file", tokens) as own:

        def ask(method, token, name=NAME):
            path, headers = f"/v1/traces/{name}/{digest(b'')}", {"Authorization": f"Bearer {token}"}
            return own.http.request(method, path, headers=headers).status_code

        assert [ask("PUT", token) for token in "xrb"] == [401, 403, 204]
        assert [ask("GET", token) for token in "xrb"] == [401, 200, 200]
        (own.home / "store/traces" / OTHER).touch()
        assert [ask(method, "b", OTHER) for method in ("PUT", "GET")] == [503, 404]


def test_a_name_keeps_the_most_recently_used(home):
    store, all_ = Store(home, 10**9), [b"%d" % number for number in range(MAX_TRACES + 1)]
    for data in all_[:-1]:
        traces.publish(store, NAME, data)
    for age, path in enumerate(sorted(home.glob("store/traces/*/*"))):
        os.utime(path, (age, age))
    assert traces.read(store, NAME, digest(b"0")) == b"0"
    traces.publish(store, NAME, all_[-1])
    assert traces.ids(store, NAME) == [digest(data) for data in all_[::-1] if data != b"1"]


def test_traces_count_towards_the_cap(home):
    store = Store(home, 25_000)
    variant = stored_variant(store, bytes(10_000))
    traces.publish(store, NAME, b"1" * 10_000)
    os.utime(next(home.glob("store/traces/*/*")), (1, 1))
    traces.publish(store, OTHER, b"2" * 10_000)
    assert 20_000 < store.size() <= 25_000 and store.variants(variant.parts.key)
    assert [len(traces.ids(store, name)) for name in (NAME, OTHER)] == [0, 1]


def test_the_commands_list_move_verify_and_remove_traces(home, tmp_path):
    def run(*words, at=home):
        return json.loads(cli("store", *words, "--json", "--store", at).stdout)

    store, file, other = Store(home, 10**9), tmp_path / "all.tar", tmp_path / "other"
    variant = stored_variant(store, b"code")
    for data in (b"old", b"new"):
        traces.publish(store, NAME, data)
    assert run("export", file, variant.parts.key) == {"variants": 1, "traces": 0}
    assert run("export", file) == run("import", file, at=other) == {"variants": 1, "traces": 2}
    assert traces.ids(Store(other, 10**9), NAME) == [digest(b"new"), digest(b"old")]
    assert [(row["name"], row["bytes"]) for row in run("list")["traces"]] == [(NAME, 3)] * 2
    assert f"{digest(b'new')[:12]} " in cli("store", "list").stdout
    next(home.glob("store/traces/*/*")).write_bytes(b"bad")
    assert run("verify", "--repair")["removed"] == len(traces.ids(store, NAME)) == 1
    assert run("remove", "--all")["bytes"] == 0


@given(place=st.integers(0, 8000), byte=st.none() | st.integers(0, 255))
def test_a_damaged_file_adds_all_its_traces_or_nothing(tmp_path_factory, place, byte):
    folder = tmp_path_factory.mktemp("damaged")
    source, store, file = Store(folder / "a", 10**9), Store(folder / "b", 10**9), folder / "file"
    for name in (NAME, OTHER):
        traces.publish(source, name, b"trace" * 100)
    archive.write(source, file)
    data = file.read_bytes()
    file.write_bytes(data[:place] + (b"" if byte is None else bytes([byte]) + data[place + 1 :]))
    try:
        archive.read(store, file, ())
        assert traces.ids(store, NAME) == traces.ids(store, OTHER) == [digest(b"trace" * 100)]
    except stoker.StokerError:
        assert store.size() == 0
