"""`kit.report`."""

from html.parser import HTMLParser

import pytest

import kitlib as kit
from tests.checks.members import StandIn
from tests.checks.pictures import both_sets
from tests.checks.problems import Problem


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text.append(data)

    def pictures(self):
        return {attributes["alt"]: attributes["src"] for tag, attributes in self.tags if tag == "img"}


@pytest.mark.parametrize(
    ("target", "plots"),
    [
        ("binary words", {"The ROC curve", "Which classes are confused"}),
        ("regression", {"Predicted against true"}),
    ],
)
def test_the_page_stands_alone_and_keeps_users_text_as_text(target, plots, tmp_path):
    problem = Problem(target)
    name = "<script>alert('é')</script> {body}"
    member = kit.blend({name: StandIn("a", problem, problem.metrics[0])})
    train, _ = both_sets(problem, tmp_path)
    page = Page(kit.report(member, tmp_path / "report.html", train))

    assert page.pictures().keys() == {"The score of each fold", "The worst mistakes", *plots}
    assert all(source.startswith("data:image/png") for source in page.pictures().values())
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert name in page.text
    assert any(f"{member.score:.4f}" in text for text in page.text)
    assert set(kit.suspects(member)["id"][:20]) <= set(page.text)


def test_a_notebook_shows_the_page_in_a_frame_that_runs_no_script(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    shown = []
    monkeypatch.setattr("IPython.get_ipython", object)
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle["text/html"]))
    problem = Problem("regression")
    path = kit.report(kit.blend([StandIn("a", problem, problem.metrics[0])]), tmp_path / "report.html")
    (tmp_path / "cell.html").write_text(shown[0], encoding="utf-8")
    ((tag, attributes),) = Page(tmp_path / "cell.html").tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", None, path.read_text("utf-8"))
