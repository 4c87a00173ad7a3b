"""The page of `estimate`, as text and in headless Chromium."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import stancelab
from tests.helpers import find_clipped_elements
from tests.study.study_helpers import choose_random_posts, draw_coded_sample, make_posts, to_coded_rows

CHROMIUM_PATH = shutil.which("chromium")


def read_page():
    return Path("shares.html").read_text("utf-8")


def test_page_describes_the_estimate_without_quoting_posts(model):
    posts = [{**row, "side": row["side"].replace("north", "<b>$北$ & \x01")} for row in make_posts()]
    stancelab.estimate(
        model, posts, draw_coded_sample(posts, 200, coders=2), by=["date:week", "side"], output="shares.html"
    )
    page = read_page()
    charts = [
        "".join(ElementTree.parse(path).getroot().itertext()) for path in sorted(Path("shares-charts").glob("*.svg"))
    ]
    assert page.count("<img") == len(charts) == 5
    assert "2024-W01" in charts[1]
    assert "$北$" in charts[2]
    assert "<b>" not in page
    assert "Difference between" in page
    assert "out-of-fold" not in page
    assert not any(row["text"][-11:] in text for row in posts for text in (page, *charts))
    for phrase in ("among 1,200 posts", "random sample of 200", "kappa was 1.00", "support vector", "arXiv:2311.01453"):
        assert phrase in page


@pytest.mark.parametrize(
    ("options", "expected_phrases"),
    [
        ({}, ["about the posts in this file", "stratified by “side”"]),
        ({"cluster": "date"}, ["wider population of “date” clusters", "over 90 values", "Survey Methodology"]),
        ({"weight": "likes"}, ["weighted by “likes”"]),
        ({"per": "date"}, ["with each “date” counted once"]),
    ],
)
def test_page_describes_the_analysis_options(constant_model, options, expected_phrases):
    posts = make_posts(likes=2)
    stancelab.estimate(
        constant_model, posts, draw_coded_sample(posts, 100, stratify="side"), output="shares.html", **options
    )
    assert [phrase for phrase in expected_phrases if phrase not in read_page()] == []


def test_page_truncates_large_sparse_estimates():
    posts = [
        {
            **row,
            "target": f"T{index % 14}",
            "truth": f"{row['truth']}{index % 3}",
            "date": f"2020-{[1, 2, 9][index % 3]}-15",
        }
        for index, row in enumerate(make_posts(400))
    ]
    model = stancelab.train(to_coded_rows(posts), model="majority", labels=sorted({row["truth"] for row in posts}))
    coded_rows = to_coded_rows(choose_random_posts(posts[::14], 15))
    stancelab.estimate(model, posts, coded_rows, by="date:quarter", output="shares.html", margin=0.1)
    assert "All targets" in read_page()
    assert "4 rarer labels" in read_page()
    assert len(list(Path("shares-charts").glob("*.svg"))) == 2


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium isn't on PATH")
def test_page_renders_offline_at_every_width(cli, estimate_argv):
    cli(*estimate_argv, "--by", "side", "--by", "date:month", "-o", "shares.html")
    favor_row = cli(*estimate_argv).parse_rows()[0]
    share, low, high = (f"{100 * float(favor_row[name]):.1f}%" for name in ("share", "low", "high"))
    url = Path("shares.html").resolve().as_uri()
    requests = []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 400, "height": 700})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        summary = page.locator("h1 + p")
        assert f"{share} are FAVOR (" in summary.inner_text()
        assert f"{low} to {high})" in summary.inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
        page.get_by_role("link", name="Methods").click()
        assert -1 <= page.get_by_role("heading", name="Methods").bounding_box()["y"] < 700

        page.emulate_media(media="print")
        assert page.evaluate("[...document.querySelectorAll('td')].every(cell => cell.checkVisibility())")
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        for media, width in [("print", 700), *(("screen", width) for width in (320, 400, 640, 1050, 1400))]:
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 700})
            assert find_clipped_elements(page) == []
    assert requests == [url]
