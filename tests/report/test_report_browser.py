"""The report's layout and script, in headless Chromium."""

import re
import shutil
from pathlib import Path

import pytest

from stancelab.cli import main
from tests.helpers import SMOKE_OVERRIDES, find_clipped_elements, read_metrics, read_sample_rows, write_rows

CHROMIUM_PATH = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium isn't on PATH")]


@pytest.fixture(scope="module")
def report_path(tmp_path_factory, svm_run_directory, tan_run_directory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    assert main(["report", str(svm_run_directory), str(tan_run_directory), "-o", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def browser_tab():
    """One tab for all tests, because opening a tab starts a renderer process."""
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page()


@pytest.fixture
def page(browser_tab, report_path):
    """The freshly loaded report on a phone-sized screen. Any script error fails the test."""
    script_errors = []

    def record_error(error):
        script_errors.append(error)

    browser_tab.on("pageerror", record_error)
    browser_tab.emulate_media(media="screen")
    browser_tab.set_viewport_size({"width": 400, "height": 700})
    # Loading another document first resets the form state and the scroll position.
    blank_path = report_path.with_name("blank.html")
    blank_path.write_text("<p>Blank</p>")
    browser_tab.goto(blank_path.as_uri())
    browser_tab.goto(report_path.as_uri())
    yield browser_tab
    browser_tab.remove_listener("pageerror", record_error)
    assert not script_errors


def is_in_viewport(page, locator):
    box = locator.bounding_box()
    viewport = page.viewport_size
    return 0 <= box["x"] <= viewport["width"] - box["width"] and 0 <= box["y"] <= viewport["height"] - box["height"]


def compute_luminance(css_colour):
    """Return the WCAG relative luminance of an rgb() or rgba() colour on a white background."""
    red, green, blue, alpha = [*map(float, re.findall(r"[\d.]+", css_colour)), 1][:4]
    channels = [alpha * value / 255 + 1 - alpha for value in (red, green, blue)]
    linear_channels = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear_channels[0] + 0.7152 * linear_channels[1] + 0.0722 * linear_channels[2]


@pytest.mark.parametrize("width", [400, 1300])
def test_page_shows_the_best_score_without_scrolling(page, svm_run_directory, width):
    page.set_viewport_size({"width": width, "height": 700})
    best_score = page.locator(".score b").first
    assert best_score.inner_text() == f"{read_metrics(svm_run_directory)['test']['f_avg']:.1f}"
    assert is_in_viewport(page, best_score)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


@pytest.mark.parametrize("width", [400, 1300])
def test_navigation_stays_visible_after_following_a_link(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    link = page.get_by_role("link", name="Learning curves")
    link.click()
    assert is_in_viewport(page, page.get_by_role("heading", name="Learning curves"))
    assert is_in_viewport(page, link)


def test_navigation_names_the_visible_data_set(page, svm_run_directory, cli):
    write_rows("posts.csv", read_sample_rows()[::2])
    cli("train", *SMOKE_OVERRIDES, "model=svm", "data=custom", "data.train=posts.csv", "hydra.run.dir=run")
    cli("report", "run", svm_run_directory)
    page.goto(Path("report.html").resolve().as_uri())
    *dataset_sections, summary_section = page.locator("section").all()
    assert len(dataset_sections) == 2
    assert summary_section.locator("h2").inner_text() == "all data sets"
    for section in dataset_sections:
        section.locator("h3").nth(2).evaluate("heading => heading.scrollIntoView()")
        assert page.evaluate("document.elementFromPoint(20, 15).innerText") == section.locator("h2").inner_text()


def test_filters_select_one_confusion_matrix_cell(page, svm_run_directory):
    confusion_matrix = read_metrics(svm_run_directory)["test"]["confusion"]
    page.select_option("[name=gold]", label="FAVOR")
    page.select_option("[name=predicted]", label="AGAINST")
    assert page.inner_text(".count").startswith(f"{confusion_matrix[0][1]} mistakes of svm")


def test_filters_survive_a_reload(page):
    page.select_option("[name=model]", label="tan")
    page.select_option("[name=gold]", label="AGAINST")
    page.get_by_label("Search").fill("e")
    expected_summary = page.inner_text(".count")
    page.get_by_role("link", name="Learning curves").click()
    page.reload()
    assert page.input_value("[name=query]") == "e"
    assert page.inner_text(".count") == expected_summary


def test_filters_match_the_list_after_back_navigation(page, report_path):
    page.select_option("[name=model]", label="tan")
    page.goto(report_path.with_name("blank.html").as_uri())
    page.go_back()
    page.evaluate("new Promise(resolve => setTimeout(resolve))")
    assert f"of {page.inner_text('[name=model] option:checked')} with seed" in page.inner_text(".count")


def test_search_matches_post_text_case_insensitively(page):
    page.select_option("[name=gold]", label="FAVOR")
    page.select_option("[name=predicted]", label="AGAINST")
    post_texts = page.locator(".mistakes article p:nth-child(2)")
    search_input = page.get_by_label("Search")
    text = post_texts.last.inner_text()
    search_input.fill(text.upper())
    search_input.press("Enter")
    assert post_texts.all_inner_texts() == [text]
    search_input.fill("no post says this")
    assert page.locator(".mistakes article").count() == 0


def test_search_ignores_the_target(page):
    target = page.locator("[name=target] option").nth(1).inner_text()
    page.select_option("[name=target]", label=target)
    unfiltered_summary = page.inner_text(".count")
    page.get_by_label("Search").fill(target)
    assert page.inner_text(".count") != unfiltered_summary
    texts = page.locator(".mistakes article p:nth-child(2)").all_inner_texts()
    assert all(word in text.lower() for text in texts for word in target.lower().split())


@pytest.mark.parametrize(("media", "width"), [("screen", 400), ("screen", 800), ("screen", 1300), ("print", 700)])
def test_tables_are_not_clipped(page, media, width):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert find_clipped_elements(page) == []


@pytest.fixture
def heat_map_tokens(page):
    """The token elements of the TAN model's first mistake."""
    page.select_option("[name=model]", label="tan")
    return page.locator(".mistakes .tokens").first.locator("span")


def test_heat_map_percentages_sum_to_100(heat_map_tokens):
    percentages = list(map(int, heat_map_tokens.locator("small").all_inner_texts()))
    assert abs(sum(percentages) - 100) <= len(percentages) / 2


def test_heat_map_text_has_aaa_contrast_at_full_opacity(heat_map_tokens):
    token = heat_map_tokens.first
    token.evaluate("token => token.style.setProperty('--weight', 1)")
    background_luminance = compute_luminance(token.evaluate("token => getComputedStyle(token).backgroundColor"))
    assert background_luminance < 0.7
    for element in (token, token.locator("small")):
        text_luminance = compute_luminance(element.evaluate("element => getComputedStyle(element).color"))
        assert (background_luminance + 0.05) / (text_luminance + 0.05) >= 7
