"""No request is costly for the process that answers HTTP. `scripts/fuzz --cost` times them too."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import Server, build, post, until

from fuzzing import cost
from stoker._graph import codec
from stoker._graph.expr import Apply
from stoker._protocol import messages


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("cost"), "--jobs", "1", "--timeout", "1") as running:
        yield running


def for_no_worker(graph):
    """It gets a 422 once it is admitted."""
    return cost.body_of(graph, platform="none")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cost.body_of(cost.sized(1, 256**3)), "more than 1000000 terms"),
        (lambda: cost.body_of(cost.sized(Apply("abs", (1,)), 256 * 256 * 50)), "512 MiB"),
        (lambda: cost.PARTS["arguments"](codec.MAX_ITEMS + 1), "1000000 arguments"),
        (lambda: cost.PARTS["outputs"](2 * codec.MAX_ITEMS + 2), "arguments and outputs"),
        (lambda: cost.PARTS["dimensions"](2 * codec.MAX_ITEMS), "more than 1000000 terms"),
        (lambda: cost.PARTS["results"](2 * codec.MAX_ITEMS), "more than 1000000 terms"),
        (lambda: cost.PARTS["hints"](20_000), "beside its graph"),
        (lambda: cost.PARTS["names"](codec.MAX_BYTES - 1000), "beside its graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_past_its_limit_is_refused_by_name(own, make, cause):
    with cost.Meter(own.process.pid).measuring() as taken:
        answer = post(own.http, make())
    assert (answer.status_code, cause in answer.json()["error"]) == (413, True), answer.text
    assert taken["peak"] < cost.MOST_BYTES


@pytest.mark.parametrize("part", cost.FRAMINGS)
def test_endless_headers_and_tiny_chunks_are_refused(own, part):
    answer = cost.raw(own.url, cost.FRAMINGS[part])
    assert (answer.status_code, part in answer.json()["error"]) == (431, True)


def test_a_body_in_ordinary_chunks_is_taken(own):
    answer = own.http.post("/v1/builds", content=(bytes(4096) for _ in range(2000)))
    assert (answer.status_code, "zstd" in answer.json()["error"]) == (400, True)


def test_a_fleet_with_a_large_training_graph_is_admitted_by_one_child(own):
    body, children = for_no_worker(cost.training(500)), set()
    with ThreadPoolExecutor(20) as pool:
        answers = [pool.submit(post, own.http, body) for _ in range(20)]
        while not all(answer.done() for answer in answers):
            children |= readers(own)
            time.sleep(0.02)
    assert {answer.result().status_code for answer in answers} == {422} and len(children) == 1


def readers(server):
    found = psutil.process_iter(["ppid", "cmdline"])
    ours = (each for each in found if each.info["ppid"] == server.process.pid)
    return {each for each in ours if "stoker._server.inspection" in (each.info["cmdline"] or ())}


def test_a_reader_that_is_killed_is_no_verdict(own):
    body, found = for_no_worker(cost.training(400)), set()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(post, own.http, body)
        until(lambda: found.update(readers(own)) or found)
        found.pop().kill()
    assert [answer.result().status_code, post(own.http, body).status_code] == [503, 422]


@pytest.mark.slow
def test_queued_requests_stay_compressed(own):
    with cost.Meter(own.process.pid).measuring() as taken:
        for number in range(6):
            assert post(own.http, cost.PARTS["text"](30_000_000 + number)).status_code == 202
    assert taken["peak"] < cost.MOST_BYTES


@pytest.mark.slow
def test_a_large_request_is_built_and_shown(server):
    graph = cost.graph_of([cost.SINE] * 2000, outputs=[cost.Ref(1)])
    status = build(server.http, cost.body_of(graph))
    assert status["state"] == "done", status
    assert "%2000 = aten.sin.default(%0)" in server.http.get(f"/builds/{status['id']}").text


def test_a_stored_graph_is_not_held_to_the_limits_of_a_request():
    request = messages.decode_request(cost.PARTS["arguments"](codec.MAX_ITEMS + 1))
    assert len(codec.decode(request.graph).body.nodes[0].args) > codec.MAX_ITEMS
