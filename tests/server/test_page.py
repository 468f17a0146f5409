"""The page, in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright
from support import Server, build, compiler_script, graph_of, request_for, scaling

from deploy.local import tool
from stoker._graph.model import Node, Ref, Tensor

MARKUP = "</pre><img src=x onerror=alert(1)><script>alert(2)</script>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def browser(programs):
    programs("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET)


@pytest.mark.slow
def test_the_page(browser, tmp_path):
    failing = f"grep -qs 'cos(' graph.cpp && echo 'error: {MARKUP}' >&2 && exit 1"
    custom = Node("theirs.op.default", (Ref(0), MARKUP), returns=Tensor("float32", (4,), (1,)))
    bad = request_for(graph_of(custom, Node("aten.cos.default", (Ref(1),))))
    with Server(
        tmp_path / "server", STOKER_TOKEN="key", CXX=compiler_script(tmp_path, failing)
    ) as own:
        own.http.headers["Authorization"] = "Bearer key"
        good = scaling(81)
        assert [build(own.http, request)["state"] for request in (good, bad)] == ["done", "failed"]
        for request in (good, good, good, bad):
            own.http.get(f"/v1/keys/{request.parts.key}")
        page = browser.new_page(http_credentials={"username": "", "password": "wrong"})
        assert page.request.get(own.url).status == 401

        page, noise = browser.new_page(http_credentials={"username": "me", "password": "key"}), []
        page.on("dialog", noise.append), page.on("console", noise.append)
        page.goto(own.url)
        expect(page.locator("#hit-rate")).to_have_text("75%")
        expect(page.locator("#workers")).to_contain_text("0 of")
        expect(page.locator("#recent")).to_contain_text(MARKUP)
        page.get_by_text(good.parts.key[:12]).click()
        expect(page.get_by_label("Graph")).to_contain_text("aten.mul.Tensor(%0, 81)")
        expect(page.get_by_label("C++")).to_contain_text("#include")
        page.get_by_role("link", name="stoker").click()
        page.get_by_text(bad.parts.key[:12]).click()
        for place in (
            page.locator("#reason"),
            page.get_by_label("Graph"),
            page.get_by_label("Log"),
        ):
            expect(place).to_contain_text(MARKUP)
        assert (page.locator("img, script").count(), noise) == (0, [])
