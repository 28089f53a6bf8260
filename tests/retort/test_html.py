import base64
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from retort.reports.dot_plot import dot_plots
from retort.reports.html import write_run_report
from retort.reports.runs import compare_runs
from retort.run.opening import open_run
from retort.run.results import Results
from retort_core.files import read_json, write_json
from tests.browser import Browser, needs_chromium
from tests.retort.made_up_runs import AWKWARD_REPLIES, add_logs, made_up_run, with_awkward_reply

SCRIPT = AWKWARD_REPLIES[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"data.tasks": ["en-en", "de-en"], "name": SCRIPT, "model.name": SCRIPT}
    folder = made_up_run(tmp_path_factory.mktemp("run"), settings, edit=with_awkward_reply, notes=[SCRIPT])
    add_logs(folder, tokens=["好", *AWKWARD_REPLIES])
    with folder.curves.open("a") as curves:
        curves.write('{"step": 9, "train/loss": NaN, "valid/$_$/bleu2": 1}\n{"step": 10, "tra')
    write_run_report(folder)
    return folder


def test_the_page_holds_scores_curves_tuning_and_embeddings(run):
    page = Page(run.report)
    assert len(page.all("caption")) == 8
    assert f"{read_json(run.metrics)['systems']['knn']['de-en']['clean']['dist2']:.2f}" in page.texts
    curves, tuning = (base64.b64decode(image["src"].partition(",")[2]).decode() for image in page.all("img"))
    assert all(
        title in curves for title in ("train loss", "valid perplexity", "valid BLEU-2 (dashed: clean)", "$_$")
    )
    assert all(title in tuning for title in ("k = 8", "temperature = 10", "weight = 0.2"))
    assert len({dot["fill"] for dot in page.all("circle")}) == 5


def test_the_page_needs_no_other_file(run):
    addresses = [attributes.get("src") or attributes.get("href") for _, attributes in Page(run.report).tags]
    assert {address[0] if address.startswith("#") else address[:5] for address in addresses if address} == {
        "#",
        "data:",
    }


def test_users_text_adds_no_markup(run):
    page = Page(run.report)
    assert len(page.all("script")) == 2
    assert SCRIPT in page.texts
    data = json.loads(next(text for text in page.texts if text.startswith('{"texts"')))
    assert " ".join(AWKWARD_REPLIES) in data["texts"]


def test_a_run_without_logs_or_a_surface_gets_a_report(tmp_path):
    folder = made_up_run(tmp_path, {"knn.name": "adaptive"}, dialogues=1)
    tuning = {"format": 1, "subset": "all", "tokens": 9, "model_perplexity": 12.5, "perplexity": 11.25}
    write_json(folder.tuning("en"), tuning)
    write_run_report(folder)
    page = Page(folder.report)
    assert page.all("img") == page.all("svg") == []
    assert any("11.25 with kNN" in text for text in page.texts)
    assert any("(every one is leaked)" in text for text in page.texts)
    assert "BLEURT" not in page.texts


@needs_chromium
def test_a_browser_filters_the_replies_and_shows_them_as_text(run, tmp_path):
    def choose(selector, value):
        browser.evaluate(f"""document.querySelectorAll({json.dumps(selector)}).forEach((menu) => {{
          menu.value = {json.dumps(value)};
          menu.dispatchEvent(new Event("input", {{bubbles: true}}));
        }})""")

    def view():
        return list(map(browser.texts, ("h2 span", "caption", "figcaption")))

    with Browser(tmp_path) as browser:
        browser.open(run.report.as_uri())
        views = [view()]
        choose("#task, [data-chooses=task]", "1")
        choose("#subset", "leaked")
        choose("[data-chooses=subset]", "all")
        choose("[data-chooses=metric]", "dist2")
        views.append(view())
        choose("#sort", "wins")
        headings, (reply, *_), scripts = map(browser.texts, ("article h4", "dd.trained", "article script"))
        assert browser.texts("#sort-against") == [f"{SCRIPT}{SCRIPT} + knncopyparrotrandomconstant"]
        assert not browser.errors
    assert len(headings) == read_json(run.metrics)["systems"]["model"]["de-en"]["leaked"]["n"]
    assert all(
        re.fullmatch(r"demo de-en, example \d+:\d+, leaked, gap 0\.00", heading) for heading in headings
    )
    assert (reply, scripts) == (" ".join(AWKWARD_REPLIES), [])
    assert [
        [[re.sub(r"\d+ (?=[a-z])| ?examples.*", "", text).strip() for text in part] for part in view]
        for view in views
    ] == [
        [[f"demo {task}"], tables, [f"{metric}, {subset}" for subset in ("novel", "clean", "all", "leaked")]]
        for task, tables, metric in (("en-en", ["novel"], "F1-gain"), ("de-en", ["all", "clean"], "Dist-2"))
    ]


def test_the_plot_puts_each_score_and_its_interval_on_the_axis(run):
    comparison, _ = compare_runs([Results(open_run(run.path))])
    assert comparison.tables["all"][0].scores["f1_char"].interval
    for panel in dot_plots(comparison)["f1_char"]:
        (start, low), *_, (end, high) = panel.ticks
        for dot in panel.dots:
            score = dot.row.scores["f1_char"]
            read = np.interp([dot.at, dot.low, dot.high], [start, end], [float(low), float(high)])
            assert read == pytest.approx([score.value, *(score.interval or [score.value] * 2)], abs=0.1)
