import functools
import pickle
import re

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import cli

import stoker
from deploy.local import write_signing_key
from stoker import _settings, _units
from stoker._supply.http import Client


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
    st.sampled_from([("B", 1), (" kB", 10**3), ("M", 10**6), (" GiB", 2**30)]),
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
        ({"precision": "int2"}, "the choices are full, bfloat16, int8, int4"),
        ({"precision": "int8", "freeze": False}, "needs freeze"),
        *(({"tolerance": bad}, "a number from 0 up") for bad in (-1, "nan", True, None, "5%")),
    ],
)
def test_a_bad_precision_or_tolerance_is_refused(options, words):
    with pytest.raises(stoker.StokerError, match=words):
        _settings.read(options)


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("builder", "http://builder:7311"),
        ("builder/stoker/", "http://builder:7311/stoker"),
        ("[::1]", "http://[::1]:7311"),
        ("httpd.example:81", "http://httpd.example:81"),
        ('"HTTPS://builder/"\r', "https://builder"),
        ("http://builder", "http://builder"),
    ],
)
def test_a_server_as_people_type_it(monkeypatch, typed, url):
    monkeypatch.setenv("STOKER_SERVER", typed)
    assert _settings.read().server == url


@pytest.mark.parametrize(
    "typed", ["http:/a", "http//a:1", "https:a", "http;//a", "htp://a", "://a", "http://http://a"]
)
def test_a_mangled_scheme_is_refused(monkeypatch, typed):
    monkeypatch.setenv("STOKER_SERVER", typed)
    with pytest.raises(stoker.StokerError, match="give a URL such as"):
        _settings.read()


def test_a_small_size_needs_its_unit(monkeypatch):
    monkeypatch.setenv("STOKER_MAX_SIZE", "10")
    with pytest.raises(stoker.StokerError, match="give its unit, as in 10GB"):
        _settings.read()
    monkeypatch.setenv("STOKER_MAX_SIZE", "5000000000")
    assert _settings.read().max_size == 5 * 10**9


def test_paths_take_a_tilde_and_stay_where_they_were_first_read(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STOKER_CA_FILE", "~/ca.pem")
    monkeypatch.setenv("STOKER_HOME", "a relative home")
    for folder in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(folder)
        found = _settings.read()
        assert (found.home, found.ca_file) == (tmp_path / "a relative home", f"{tmp_path}/ca.pem")


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["status"], {"STOKER_PUBLIC_KEY": "~/gone"}),
        (["status"], {"STOKER_PREDICT": "~/gone.toml"}),
        (["doctor"], {"STOKER_CA_FILE": "~/gone", "STOKER_SERVER": "https://127.0.0.1:1"}),
        *(
            (["serve", "--port=0", f"--{f}=~/gone"], {})
            for f in ("token-file", "tls-cert", "signing-key")
        ),
        (["store", "list", "--store=~/gone"], {}),
        (["store", "import", "~/gone"], {}),
        (["show", "~/gone"], {}),
        (["run", "~/gone"], {}),
    ],
)
def test_a_missing_file_is_called_missing(words, env):
    done = cli(*words, **env, HOME="/h", COLUMNS=200)
    assert done.returncode and re.search(r"/h/gone\S* is missing", done.stdout + done.stderr)


@pytest.mark.parametrize("by_option", [False, True])
def test_the_policy_off_works_whatever_else_is_set(monkeypatch, by_option):
    for name in (
        "SERVER",
        "MAX_SIZE",
        "PUBLIC_KEY",
        "TARGET",
        "LOG",
        "PREDICT",
        "STRICT",
        "POLICY",
    ):
        monkeypatch.setenv(f"STOKER_{name}", "http:/ what")
    monkeypatch.setenv("STOKER_POLICY", "sync" if by_option else " OFF")
    options = {"precision": "int3", **({"policy": "off"} if by_option else {})}
    for compile in (stoker.compile, functools.partial(torch.compile, backend="stoker")):
        assert compile(torch.neg, options=options)(torch.ones(1)) == -1
    assert stoker.stats().eager_calls == 2 and not stoker.stats().failures


@pytest.fixture
def private(tmp_path):
    """A key's file, its PEM text, the secret in that, and its public key."""
    public = write_signing_key(path := tmp_path / "publish.pem")
    return path, path.read_text(), path.read_text().splitlines()[1], public


def test_a_publish_key_as_people_give_it(monkeypatch, private):
    path, text, _, public = private
    (saved := path.with_name("saved")).write_text(text, "utf-16", newline="\r\n")
    for typed in (
        path,
        saved,
        text,
        f'"{text}"',
        text.replace("\n", " "),
        text.replace("\n", r"\n"),
    ):
        monkeypatch.setenv("STOKER_PUBLISH_KEY", str(typed))
        assert _settings.read().publish_key.public_key == public
        assert len({_settings.read(), _settings.read()}) == 1


def test_a_bad_publish_key_is_refused_and_never_quoted(monkeypatch, private):
    path, text, secret, public = private
    path.with_name("cut").write_text(text[:70])
    for typed in (
        secret,
        text[:-20],
        text[20:],
        public,
        path.with_name("cut"),
        path.parent,
        "a.pem",
    ):
        monkeypatch.setenv("STOKER_PUBLISH_KEY", str(typed))
        with pytest.raises(stoker.StokerError, match=r"^STOKER_PUBLISH_KEY") as refused:
            _settings.read()
        assert secret[-20:] not in str(refused.value)


def test_a_publish_key_shows_nowhere(monkeypatch, private, embedded):
    monkeypatch.setenv("STOKER_PUBLISH_KEY", private[1])
    settings = _settings.read()
    with pytest.raises(TypeError, match="never pickled"):
        pickle.dumps(settings)
    doctor, server = cli("doctor"), psutil.Process(Client(settings).health().pid)
    shown = [settings, vars(settings), doctor, server.environ(), server.cmdline()]
    shown.append(pickle.dumps(stoker.compile(torch.nn.ReLU())))
    assert "server" in doctor.stdout and private[2] not in repr(shown)
