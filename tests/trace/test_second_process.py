"""A trace that one process saved serves another only if it is right there."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import finish, run_script

UNGUARDED = Path(__file__).with_name("programs") / "unguarded.py"
# Each with a word of the reason that `stats()` has to give.
NOT_SAVED = {
    "ranks of a group": "traced in this process",
    # Older versions cannot trace a string's hash at all.
    "hash": "hash()" if torch.__version__ >= "2.13" else "traced in this process",
    **dict.fromkeys(("id", "id as text", "id in a table", "kept id"), "id()"),
    "address": "address",
    "set order": "frozenset",
    "dir": "dir()",
    "metaclass": "Judged",
}
# Graph breaks on older versions.
BREAKS = ("named tuple default", "installed package", "enum members") * (torch.__version__ < "2.13")


def run_file(path, *args, seed=0):
    env = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return finish(subprocess.Popen([sys.executable, path, *args], env=env, **pipes), 900)


QUICK = """rank, unset variable, hash, assumed constant, dataclass default, enum by name,
    hasattr of a module, key error, registry length, tensor method, id as a kept key, kept id"""


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_what_dynamo_does_not_guard(quick):
    names = [name.strip() for name in QUICK.split(",")] if quick else []
    runs = (run_file(UNGUARDED, k, *names, seed=seed) for seed, k in enumerate("223", 1))
    first, same, other = runs
    not_saved = NOT_SAVED.keys() & first.keys()
    for found in (first, same, other):
        assert not [name for name, case in found.items() if not (case["right"] and case["native"])]
    breaks = first.keys() & BREAKS
    assert {name for name, case in same.items() if case["traces"]} == not_saved
    assert {name for name, case in first.items() if case["reason"]} == not_saved | breaks
    assert all("graph break" in first[name]["reason"] for name in breaks)
    assert all(NOT_SAVED[name] in first[name]["reason"] for name in not_saved)


@pytest.mark.slow
def test_any_edit_to_a_file_that_tracing_entered(tmp_path):
    (tmp_path / "layers.py").write_text("def double(x):\n    return x * 2\n")
    (tmp_path / "unused.py").write_text("")
    (tmp_path / "app.py").write_text(
        "import layers, stoker, torch, unused\n"
        "stoker.compile(layers.double, options={'policy': 'sync'})(torch.ones(4))\n"
        "print([stoker.stats().traces, stoker.stats().native_calls])\n"
    )
    assert run_file(tmp_path / "app.py") == [1, 1]
    (tmp_path / "unused.py").write_text("EDITED = True\n")
    assert run_file(tmp_path / "app.py") == [0, 1]
    with open(tmp_path / "layers.py", "a") as file:
        file.write("EDITED = True\n")
    assert run_file(tmp_path / "app.py") == [1, 1]


@pytest.mark.slow
def test_a_second_model_does_not_spoil_the_traces_of_the_first():
    script = """
        import os, stoker, transformers as t
        def other():
            t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9))
        if "SECOND" in os.environ:
            other()
        sizes = dict(hidden_size=8, num_attention_heads=1, intermediate_size=8, vocab_size=9)
        model = t.BertModel(t.BertConfig(num_hidden_layers=1, **sizes)).eval()
        run, ids = stoker.compile(model, options={"policy": "sync"}), torch.tensor([[1, 2, 3]])
        with torch.no_grad():
            expected = model(ids)[0]
            torch.testing.assert_close(run(ids)[0], expected)
            other()
            torch.testing.assert_close(run(ids)[0], expected)
        print([stoker.stats().traces, stoker.stats().native_calls])
    """
    assert run_script(script) == [1, 2]
    assert run_script(script, SECOND=1) == [0, 2]


def test_a_registry_may_grow_beside_a_dictionary_that_is_read_by_place():
    script = """
        import os, stoker
        class Registry(dict): pass
        GAINS = Registry.fromkeys(os.environ["NAMES"].split(), 2)
        def step(x, seen):
            seen[len(seen)] = True
            return x * dict.get(GAINS, "ours") + sum(seen.values())
        run, seen = stoker.compile(step, options={"policy": "sync"}), {0: True}
        assert run(torch.ones(4), seen).sum() == 16 and seen == {0: True, 1: True}
        print([stoker.stats().traces, stoker.stats().native_calls])
    """
    assert run_script(script, NAMES="ours") == [1, 1]
    assert run_script(script, NAMES="theirs ours") == [0, 1]


@pytest.mark.slow
def test_an_older_trace_serves_while_a_wider_one_has_no_code():
    script = """
        import os, stoker
        run = stoker.compile(lambda x: x.tanh() * 4.75)
        for size in os.environ["SIZES"].split():
            x = torch.ones(int(size))
            torch.testing.assert_close(run(x), x.tanh() * 4.75)
            stoker.wait(200)
        print([stoker.stats().traces, stoker.stats().native_calls])
    """
    assert run_script(script, SIZES="3 3") == [1, 1]
    assert run_script(script, SIZES="5 3", STOKER_POLICY="offline") == [1, 1]
    assert run_script(script, SIZES="5 3", STOKER_POLICY="offline") == [0, 1]
    assert run_script(script, SIZES="3", STOKER_POLICY="offline", STOKER_STRICT=1) == [0, 1]


@pytest.mark.parametrize("options", [{"policy": "sync"}, {"policy": "offline", "strict": True}])
@pytest.mark.slow
def test_threads_that_make_the_first_call_together(options):
    script = """
        import os, stoker, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        run = stoker.compile(lambda x: x * 2, options=json.loads(os.environ["OPTIONS"]))
        barrier = threading.Barrier(8)
        sys.setswitchinterval(1e-5)
        def call(_):
            barrier.wait()
            return run(torch.ones(4)).sum().item()
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(call, range(8))) == [8] * 8
        print([stoker.stats().traces, stoker.stats().native_calls])
    """
    assert run_script(script, OPTIONS='{"policy": "sync"}') == [1, 8]
    given = str(options).replace("'", '"').replace("True", "true")
    assert run_script(script, OPTIONS=given) == [0, 8]


@pytest.mark.slow
def test_a_fork_while_a_saved_trace_imports_a_module(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(2)\nGAIN = 2\n")
    (tmp_path / "service.py").write_text(
        textwrap.dedent("""
            import os, signal, sys, time, stoker, torch
            def scale(x):
                if torch.compiler.is_compiling():
                    import slow
                    return x * slow.GAIN
                return x * 2
            run = stoker.compile(scale)
            run(torch.ones(4))
            if os.environ.get("PRELOAD"):
                while "slow" not in sys.modules:
                    time.sleep(0.01)
                if os.fork():
                    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
                signal.alarm(60)
            assert stoker.wait(200) and run(torch.ones(4)).sum() == 8
            print([stoker.stats().traces, stoker.stats().native_calls])
        """)
    )
    # As under gunicorn, the calls are made while the service's own module is being imported.
    assert run_script("import service", PYTHONPATH=tmp_path) == [1, 1]
    assert run_script("import service", PYTHONPATH=tmp_path, PRELOAD=1) == [0, 1]
