"""The manual's examples run, its links lead somewhere, and its messages are the real ones."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report, results

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
QUICK = ("README", "quickstart", "predict", "troubleshooting")
# A page whose examples compile has to end with native code that ran, or that is ready to.
ENDING = """
if "stoker" in globals():
    stoker.wait(600)
    seen = stoker.stats()
    assert not seen.failures and all(g.state == "native" for g in seen.graphs if g.key), seen
    print("graphs:", sum(bool(graph.key) for graph in seen.graphs))
"""


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem not in QUICK))
        for page in filter(examples, PAGES)
    ],
)
def test_the_examples_run_in_order(page, tmp_path):
    (script := tmp_path / "example.py").write_text(examples(page) + ENDING)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if re.search(r"stoker\.(compile|export)\(", examples(page)):
        assert int(done.stdout.split()[-1])


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page, file, anchor)


def test_the_tables_are_those_of_the_results():
    assert report.filled(PAGES[report.PAGE]) == PAGES[report.PAGE], "python -m benchmarks.report"
    assert report.filled("<!-- gains -->\n| stale |\n").count("x |") > 20


def test_a_row_that_is_measured_again_takes_the_place_of_the_old_one(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    results.keep("times", [{"model": "a", "ms": "1"}, {"model": "b", "ms": "2"}])
    results.keep("times", [{"model": "a", "ms": "3"}])
    assert [row["ms"] for row in results.read(results.machine(), "times")] == ["3", "2"]


def test_each_quoted_message_is_in_the_source():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("src/stoker/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    phrases = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    messages = re.findall(r"^> (.*)", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    # The manual's example of a host, and a choice between two words.
    messages = [re.sub(r"\bbuilder\b|(?<=upgrade the )client", "X", each) for each in messages]
    # A message is put together from several phrases, and from names and numbers of the user's.
    prose = re.compile(r"(?<![^ ])[a-z']+(?: [a-z']+){2,}(?![^ ,;:])")
    unknown = {
        m: [run for run in prose.findall(m) if not is_made_of(run, phrases)] for m in messages
    }
    assert len(messages) > 20 and not {message: runs for message, runs in unknown.items() if runs}
    assert not is_made_of("the server has gone to lunch", phrases)


def is_made_of(text, phrases):
    """Whether it is at most two pieces of them, each of two words or more."""
    words = text.split()
    cuts = ((words[:at], words[at:]) for at in range(2, len(words) - 1))
    return text in phrases or any(all(" ".join(part) in phrases for part in cut) for cut in cuts)
