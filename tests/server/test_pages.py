"""The three pages in headless Chromium, against the command in a process of its own."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

import stancelab
from tests.helpers import read_rows, write_rows
from tests.server.server_helpers import (
    ARABIC_TEXT,
    CHINESE_TEXT,
    MARKUP_TEXT,
    TARGET,
    ServerProcess,
    get_true_label,
    make_unlabelled_rows,
)

CHROMIUM_PATH = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM_PATH, reason="chromium isn't on PATH")]
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=30_000)

UNUSUAL_TEXTS = [ARABIC_TEXT, CHINESE_TEXT, MARKUP_TEXT, "love " + "long" * 100]
POSTS = [*make_unlabelled_rows(40), *({"id": "", "target": TARGET, "text": text} for text in UNUSUAL_TEXTS)]
SHORTCUT_BY_LABEL = {"FAVOR": "1", "AGAINST": "2", "NONE": "3"}


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def browser_context(browser):
    """A narrow window, in which no script may fail and no request may leave the server."""
    browser_context = browser.new_context(viewport={"width": 400, "height": 700}, reduced_motion="reduce")
    page_errors = []
    browser_context.on("weberror", lambda error: page_errors.append(error.error))
    browser_context.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or page_errors.append(request.url)
    )
    yield browser_context
    browser_context.close()
    assert page_errors == []


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    write_rows(
        directory / "posts.csv", [row | {"parent": "1-0" if row["text"] == CHINESE_TEXT else ""} for row in POSTS]
    )
    return directory


@pytest.fixture(scope="module")
def server(svm_run_directory, server_directory):
    with ServerProcess(
        svm_run_directory, "--posts", "posts.csv", "--parent-column", "parent", cwd=server_directory
    ) as server:
        yield server


@pytest.fixture
def corrections_path(server_directory):
    (server_directory / "corrections-posts.csv").unlink(missing_ok=True)
    return server_directory / "corrections-posts.csv"


def open_page(browser_context, url):
    page = browser_context.new_page()
    page.goto(url)
    expect(page.locator("#subject")).not_to_be_empty()
    return page


def assert_no_horizontal_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def get_text_direction(locator):
    return locator.evaluate("element => getComputedStyle(element).direction")


def read_corrections(path):
    return [(row["text"], row["stance"]) for row in read_rows(path, ",")]


def test_predict_page_shows_the_probabilities_and_word_effects(browser_context, server, svm_model):
    page = open_page(browser_context, server.url.removesuffix("review"))
    page.keyboard.type("I hate the new tram")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".explanation mark:not(.opposing)", has_text="hate")).to_be_visible()
    (probabilities,) = svm_model.predict_proba("I hate the new tram", TARGET)
    expect(page.locator(".probabilities data")).to_have_text([f"{value:.1%}" for value in probabilities])
    expect(page.locator(".predicted-label")).to_have_text("AGAINST")
    page.get_by_label("Post", exact=True).fill(MARKUP_TEXT)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".explanation")).to_contain_text("<tram onclick=")
    assert_no_horizontal_overflow(page)


def test_predict_page_predicts_for_several_targets(browser_context, server):
    page = open_page(browser_context, server.url.removesuffix("review"))
    page.keyboard.type("I love it")
    page.get_by_role("button", name="Add a target").first.click()
    page.get_by_role("button", name="Predict").click()
    expect(page.locator(".predicted-label")).to_have_text(["FAVOR Trams", "FAVOR Buses"])


def test_predict_page_labels_a_dropped_file(browser_context, server, svm_model):
    page = open_page(browser_context, server.url.removesuffix("review"))
    data_transfer = page.evaluate_handle("""() => {
        const transfer = new DataTransfer();
        transfer.items.add(new File(["text\\nI love it\\nI hate it\\n"], "new.csv"));
        return transfer;
    }""")
    page.dispatch_event("#drop-area", "drop", {"dataTransfer": data_transfer})
    expect(page.locator("#job-message")).to_contain_text("new.csv has no target column")
    page.get_by_role("combobox", name="Target of all rows").select_option(TARGET)
    page.get_by_role("button", name="Try again").press("Enter")
    expect(page.locator("#job-message")).to_have_text("new.csv: 2 rows done")
    page.reload()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "new-labelled.csv"
    assert [row["predicted_stance"] for row in read_rows(download.value.path(), ",")] == ["FAVOR", "AGAINST"]


def test_review_page_corrects_and_undoes_by_keyboard(browser_context, server, corrections_path):
    page = open_page(browser_context, server.url)
    cards = page.locator("article")
    expect(cards).to_have_count(30)
    texts = cards.locator("> .post-text").all_inner_texts()
    second_prediction = cards.nth(1).locator(".label-name").inner_text()
    for key in ("2", "Enter", "j", "x"):
        page.keyboard.press(key)
    expect(page.locator("#counts")).to_have_text("3 of 44 reviewed")
    expected_rows = [(texts[0], "AGAINST"), (texts[1], second_prediction), (texts[3], "UNKNOWN")]
    assert read_corrections(corrections_path) == expected_rows
    page.reload()
    expect(page.locator("#match-count")).to_contain_text("41 posts")
    page.keyboard.press("u")
    expect(page.locator("#counts")).to_have_text("2 of 44 reviewed")
    expect(page.locator("article[aria-current] > .post-text")).to_have_text(texts[3])
    assert read_corrections(corrections_path) == expected_rows[:2]
    assert "data.corrections=corrections-posts.csv" in page.locator("#command").text_content()


def test_review_page_finds_posts_and_shows_them_as_text(browser_context, server, corrections_path):
    page = open_page(browser_context, server.url)
    texts = page.locator("article > .post-text")
    page.get_by_role("button", name="Show more").click()
    expect(texts).to_have_count(len(POSTS))
    assert get_text_direction(texts.filter(has_text=ARABIC_TEXT)) == "rtl"
    expect(texts.filter(has_text="<tram onclick=")).to_have_count(1)
    assert_no_horizontal_overflow(page)
    page.keyboard.press("/")
    page.keyboard.type("电车")
    expect(texts).to_have_text([CHINESE_TEXT])
    expect(page.locator("blockquote")).to_contain_text(POSTS[0]["text"])


def label_current_post(page, post_number):
    expect(page.locator("#position")).to_contain_text(f"Post {post_number} of")
    page.keyboard.press(SHORTCUT_BY_LABEL[get_true_label(page.inner_text("#text"))])
    expect(page.locator("#status")).to_contain_text(f"Post {post_number} saved")


def test_coding_page_loses_no_label_to_a_kill_a_reload_or_a_second_tab(browser_context):
    posts = [{"target": TARGET, "text": row["text"], "reply context": "A new tram?"} for row in POSTS[-8:]]
    codebook = {"FAVOR": "Wants <b>trams</b>.", "AGAINST": "Wants none.", "NONE": "Neither."}
    sampled_rows = stancelab.sample(posts, 8, coders=2, overlap=8, codebook=codebook, output="coding")
    with ServerProcess("--code", "coding", "--coder", 1) as server:
        page = open_page(browser_context, server.url)
        expect(page.locator("#codebook")).to_contain_text("Wants <b>trams</b>.")
        expect(page.locator("blockquote")).to_contain_text("A new tram?")
        for post_number in (1, 2, 3):
            label_current_post(page, post_number)
        server.kill()
    page.keyboard.press("1")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#status")).to_be_empty()

    with ServerProcess("--code", "coding", "--coder", 1, port=server.port) as server:
        label_current_post(page, 4)
        second_page = open_page(browser_context, server.url)
        label_current_post(second_page, 5)
        page.keyboard.press("2" if get_true_label(page.inner_text("#text")) != "AGAINST" else "1")
        expect(page.get_by_role("alert")).to_contain_text("Post 5 was changed elsewhere")
        label_current_post(page, 6)
        page.reload()
        expect(page.locator("#position")).to_have_text("Post 7 of 8")
        page.keyboard.press("u")
        expect(page.locator("#status")).to_have_text("✓ Post 6 saved: no label")
        page.keyboard.press("n")
        page.keyboard.type("Unsure: 1 or 2")
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("✓ Note saved")
        for post_number in (6, 7, 8):
            assert_no_horizontal_overflow(page)
            label_current_post(page, post_number)
        expect(page.get_by_text("All posts have a label")).to_be_visible()
        if sys.platform != "win32":
            server.process.send_signal(signal.SIGINT)
            assert (server.process.stderr.read(), server.process.wait()) == ("", 0)

    second_coder_rows = [
        row | {"stance": get_true_label(row["text"])} for row in sampled_rows if row["coder"] == "coder-2"
    ]
    agreement = stancelab.agree(Path("coding/coder-1.xlsx"), second_coder_rows)
    assert (agreement["shared"], agreement["agreement"]) == (8, 1)
    assert "Unsure: 1 or 2" in str(agreement["merged"])
