"""The fuzzer of scripts/fuzz-programs, on fixed seeds."""

from collections import Counter

import pytest
import torch

from fuzzing import judge
from fuzzing.check import NotNative, check
from fuzzing.generate import GROUP, generate
from fuzzing.inputs import Input
from fuzzing.program import Program, Step

# These run uncompiled, as they should: one writes to an input with gradients, one to bools' bytes.
UNCOMPILED = {76, 196}


def assert_clean(seeds):
    seeds = sorted(set(seeds) - UNCOMPILED)
    report = check([generate(seed) for seed in seeds])
    assert not report.findings, "\n".join(
        f"{f.detail}\n{f.program.as_test()}" for f in report.findings
    )
    assert report.counts["programs native with the check off"] == len(seeds)


@pytest.mark.parametrize("group", range(4), ids=["plain", "symbolic", "frozen", "trained"])
def test_a_handful(group):
    assert_clean(range(group * GROUP, group * GROUP + 5))


@pytest.mark.slow
@pytest.mark.parametrize("group", range(4, 10))
def test_a_whole_group(group):
    assert_clean(range(group * GROUP, (group + 1) * GROUP))


@pytest.mark.parametrize("seed", sorted(UNCOMPILED))
def test_a_seed_that_is_left_out_runs_uncompiled(seed):
    with pytest.raises(NotNative, match="writes"):
        check([generate(seed)])


def test_a_seed_gives_one_program_and_its_source_gives_it_back():
    program, found = generate(7), []
    assert program == generate(7) != generate(8)

    def record(programs):
        found.extend(programs)
        return check([])

    names = {"torch": torch, "Program": Program, "Input": Input, "Step": Step, "check": record}
    exec(f"{program.as_test()}\ntest_program()", names)
    assert found == [program]


def test_the_judge_excuses_rounding_and_nothing_more():
    steps = (Step("v0", "x0.sum(1)", "adds"), Step("v1", "x0.argmax(1)"))
    program = Program(0, (Input("x0", torch.float32, (4, 3000)),), steps, ("v0", "v1"))
    [x] = program.arguments()
    total, place = program(x)

    def verdict(*actual):
        return judge.difference(program, program.arguments, actual, [total, place, x], Counter())

    assert verdict(x.flip(1).sum(1), place, x) is None
    assert "value 0 differs" in verdict(total + 0.01, place, x)
    assert "value 1 differs" in verdict(total, place + 1, x)
    assert "value 2 differs" in verdict(total, place, x.roll(1))
