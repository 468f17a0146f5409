import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import _settings, _units


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("STOKER_POLICY", "fast", "async, sync, offline, off"),
        ("STOKER_STRICT", "maybe", "true"),
        ("STOKER_TARGET", "tvm", "inductor"),
        ("STOKER_PLATFORM", "pentium", "x86-64-v3"),
        ("STOKER_LOG", "loud", "debug"),
        ("STOKER_MAX_SIZE", "lots", "10GB"),
        ("STOKER_SERVER", "ftp://localhost", "http://"),
        ("STOKER_SERVER", "http://localhost:port", "http://"),
        ("STOKER_SERVER", "http://me:pw@localhost", "STOKER_TOKEN"),
        ("STOKER_TOKEN", "a\r\nb: c", "printable"),
    ],
)
def test_a_bad_value_names_the_setting_and_the_choices(monkeypatch, name, value, says):
    monkeypatch.setenv(name, value)
    with pytest.raises(stoker.StokerError, match=f"{name}.*{says}"):
        _settings.read()


def test_an_unknown_option_reaches_the_caller():
    with pytest.raises(Exception, match=r"unknown option 'polcy'.*policy, strict"):
        torch.compile(torch.sin, backend="stoker", options={"polcy": "sync"})(torch.ones(1))


def test_options_beat_the_environment(monkeypatch):
    monkeypatch.setenv("STOKER_POLICY", " Offline ")
    monkeypatch.setenv("STOKER_STRICT", "1")
    assert (_settings.read().policy, _settings.read().strict) == ("offline", True)
    settings = _settings.read({"policy": "sync", "strict": False})
    assert (settings.policy, settings.strict) == ("sync", False)


@given(
    st.integers(1, 10**6),
    st.sampled_from([("", 1), ("B", 1), (" kB", 10**3), ("M", 10**6), (" GiB", 2**30)]),
)
def test_sizes(number, unit):
    assert _units.parse_size("size", f"{number}{unit[0]}") == number * unit[1]


@pytest.mark.parametrize("spelled", ["bfloat16", " BF16\r", torch.bfloat16])
def test_a_precision_implies_freeze(spelled):
    found = _settings.read({"precision": spelled, "tolerance": "0.05"})
    assert (
        dict(found.build) == {"freeze": True, "precision": "bfloat16"} and found.tolerance == 0.05
    )
    assert dict(found.stepped_up().build) == {"freeze": True} and not found.unfrozen().build


def test_options_beat_the_precision_in_the_environment(monkeypatch):
    monkeypatch.setenv("STOKER_PRECISION", "int8")
    assert _settings.read().rounding == "int8"
    assert (
        _settings.read({"precision": "full"}).build == _settings.read({"freeze": False}).build == ()
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int4"}, "the choices are full, bfloat16, int8"),
        ({"precision": "int8", "freeze": False}, "needs freeze"),
        *(({"tolerance": bad}, "a number from 0 up") for bad in (-1, "nan", True, None, "5%")),
    ],
)
def test_a_bad_precision_or_tolerance_is_refused(options, words):
    with pytest.raises(stoker.StokerError, match=words):
        _settings.read(options)
