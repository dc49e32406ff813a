from html.parser import HTMLParser

from tests.support import NO_RULES, SETUP, store_winner
from tuner_db import Outcome, Store
from tuner_reports import render, series


class Page(HTMLParser):
    def __init__(self, db):
        super().__init__()
        self.tags, self.text = [], ""
        with Store(str(db), create=True) as store:
            self.feed(render(store.studies()))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data + "|"


def test_shows_the_finals_times_and_needs_no_network(tmp_path):
    store_winner(tmp_path / "t.db", {"m": 64}, {"B": 1}, us=10.0, default={"B": 2})
    page = Page(tmp_path / "t.db")
    assert "20.00|10.00|2.00x|2|" in page.text
    assert sum(attributes.get("class") == "plotly-graph-div" for _, attributes in page.tags) == 2
    assert not any("src" in attributes for _, attributes in page.tags)


def test_marks_interpreter_and_stale_results(tmp_path):
    store_winner(tmp_path / "t.db", {"m": 64}, {"B": 1}, timing="interpreter")
    store_winner(tmp_path / "t.db", {"m": 64}, {"B": 1}, timing="interpreter", triton="4.0")
    text = Page(tmp_path / "t.db").text
    assert "say nothing about a GPU" in text
    assert "stale" in text
    assert "10.00|10.00|none|" in text


def test_stored_text_stays_text(tmp_path):
    text = '</script><img src="x">'
    store_winner(tmp_path / "t.db", {text: text}, {text: text}, kernel=text, device=text)
    page = Page(tmp_path / "t.db")
    assert text in page.text
    assert "img" not in [tag for tag, _ in page.tags]


def test_empty_database_says_what_to_do(tmp_path):
    assert "tuner search" in Page(tmp_path / "t.db").text


def test_history_numbers_trials_among_the_failures(tmp_path):
    with Store(str(tmp_path / "t.db"), create=True) as store:
        study = store.begin_study(SETUP, NO_RULES, {})
        for block, us in enumerate([5.0, None, 7.0, 3.0]):
            store.record(study, {"B": block}, Outcome("ok" if us else "wrong", "run", us=us))
        history = series.history(store.study(study))
    assert (history.numbers, history.best_so_far) == ([1, 3, 4], [5.0, 5.0, 3.0])
