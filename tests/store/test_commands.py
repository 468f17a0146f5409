"""`stoker store`, and the file that it exports."""

import json
import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import cli, forget, native, only_native_calls, stored_variant

import stoker
from stoker._store import Store, archive, upkeep

SAMPLE = Path(__file__).with_name("samples") / "v1.tar"


def store_cli(*args):
    done = cli("store", *args, "--json")
    return done.returncode, json.loads(done.stdout or "null")


def test_an_export_warms_another_store(home, tmp_path, monkeypatch):
    x, one = torch.ones(5), {"variants": 1, "traces": 0}
    native(lambda x: x * 91)(x), native(lambda x: x * 92)(x)
    first, second = (graph.key for graph in stoker.stats().graphs)
    assert {row["key"] for row in store_cli("list")[1]["variants"]} == {first, second}
    assert store_cli("export", tmp_path / "one.tar", first[:10]) == (0, one)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "other"))
    assert store_cli("import", tmp_path / "one.tar") == (0, one)
    forget()
    with only_native_calls():
        torch.testing.assert_close(native(lambda x: x * 91, {"policy": "offline"})(x), x * 91)
    assert first[:12] in cli("store", "list").stdout


def test_verify_finds_damage_and_repairs_only_when_told(home):
    store = Store(home, 10**9)
    good, bad = stored_variant(store, b"good"), stored_variant(store, b"bad")
    next(home.glob(f"store/blobs/*/{bad.blobs['library']}")).write_bytes(b"bat")
    for _ in range(2):
        status, report = store_cli("verify")
        assert (status, len(report["faults"])) == (1, 2)
    assert store_cli("verify", "--repair")[0] == 0
    assert store_cli("verify") == (0, {"faults": {}, "removed": 0})
    assert store.variants(good.parts.key) == [good]


def test_collect_spares_what_is_used_and_what_is_being_written(home):
    store = Store(home, 10**9)
    older, newer = (stored_variant(store, data * 10_000) for data in (b"a", b"b"))
    store.put(b"abandoned")
    for path in home.glob("store/*/*/*"):
        os.utime(path, (1, 1 if path.name == older.blobs["library"] else 2))
    fresh = store.put(b"its record is yet to come")
    assert store_cli("collect")[1]["freed"] == len(b"abandoned")
    store_cli("collect", "--max-size", "15kB")
    assert [record.variant for record in upkeep.records(store)] == [newer] and store.get(fresh)


def test_remove_keeps_blobs_that_another_key_uses(home):
    store = Store(home, 10**9)
    first = stored_variant(store, b"shared")
    store.add(second := replace(first, parts=replace(first.parts, target="iree")))
    assert [cli("store", "remove", *args).returncode for args in ((), ("",), ("zz",))] == [2, 2, 2]
    assert store_cli("remove", first.parts.key)[0] == 0
    assert (store.variants(first.parts.key), store.variants(second.parts.key)) == ([], [second])
    assert store_cli("remove", "--all")[1]["bytes"] == 0


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_first_format_opens_as_a_file_and_as_a_folder(home, tmp_path, as_folder):
    store = Store(home, 10**9)
    if as_folder:
        with tarfile.open(SAMPLE) as tar:
            tar.extractall(home / "store", filter="data")
    else:
        assert archive.read(store, SAMPLE, ()) == (2, 0)
    variants = [variant for name in store.known_keys() for variant in store.variants(name)]
    assert sorted(store.get(variant.blobs["library"]) for variant in variants) == [
        b"plain",
        b"signed",
    ]
    signer = SAMPLE.with_name("v1.pub").read_text().strip()
    assert len(upkeep.faults(store, [signer])) == 1 and not upkeep.faults(store, ())
    archive.write(store, tmp_path / "again.tar")
    assert (tmp_path / "again.tar").read_bytes() == SAMPLE.read_bytes()


@given(place=st.integers(0, 7000), byte=st.none() | st.integers(0, 255))
def test_a_damaged_file_is_imported_whole_or_not_at_all(tmp_path_factory, place, byte):
    folder, data = tmp_path_factory.mktemp("damaged"), SAMPLE.read_bytes()
    rest = b"" if byte is None else bytes([byte]) + data[place + 1 :]
    (folder / "file").write_bytes(data[:place] + rest)
    store = Store(folder, 10**9)
    try:
        assert archive.read(store, folder / "file", ()).variants == store.count() == 2
    except stoker.StokerError:
        assert store.size() == 0
