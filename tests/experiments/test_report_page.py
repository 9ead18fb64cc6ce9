"""The report's page in Chromium. Most tests share one page with fixed answers, and all share one browser tab."""

import csv
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from chromium import launch_chromium
from PIL import Image
from support import TINY, dump_json, random_images

import relvqa
from relvqa.data.questions.questions import Question, Questions
from relvqa.data.store import write_store
from relvqa.experiments.report.content import RunAnswers, build_page_content, compute_paired_differences
from relvqa.experiments.report.render import render_page
from relvqa.utils.spreadsheet import format_csv_rows

pytestmark = pytest.mark.browser

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> $x$ &amp; #1=50%"
FIRST_ID = 2**60
LONG_NAME = "option=value_" * 10
RUN_NAMES = ["blind", "=<i>sees", LONG_NAME]
TEXTS = [
    "The cup is on the table.",
    "The person is in front of the pony.",
    "The cat is LEFT  of the dog.",
    "The cat is at the left side of the dog.",
    "左边的猫是什么颜色",
    "Is the café open (c++)?",
    '=1+1, "quoted"\nsecond line',
    " @SUM(A1)",
    "'-x",
    "\tindented",
    "-5",
    "+",
    MARKUP,
]
TEXTS += ["Which animal is it?"] * (60 - len(TEXTS))
TYPES = [MARKUP] * 30 + ["animal"] * 20 + [""] * 10
TRUTHS = ["<b>owl</b>", "horse"] * 30
WRONG_ROWS = [range(20, 48), range(0, 60, 10), range(50, 60)]  # for each run
ANSWERS = [["red fox" if row in rows else truth for row, truth in enumerate(TRUTHS)] for rows in WRONG_ROWS]


@pytest.fixture(scope="module")
def report_file(tmp_path_factory):
    questions = Questions.from_records(
        Question(FIRST_ID + row, 1000 + row // 2, TEXTS[row], [TRUTHS[row]], {"question_type": TYPES[row]})
        for row in range(60)
    )
    runs = [
        RunAnswers(name, "fixed", answers, np.arange(60) * 7 % 60 / 100, 1.0 * np.equal(answers, TRUTHS))
        for name, answers in zip(RUN_NAMES, ANSWERS, strict=True)
    ]
    differences = compute_paired_differences(questions, runs)
    summary = {"dataset": MARKUP, "split": "val", "caveats": [MARKUP], "differences": differences}
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_bytes(render_page(build_page_content(questions, "exact", runs) | summary))
    return path


@pytest.fixture(scope="module")
def tab():
    """The browser tab, and the list of its errors, console messages and requests for anything but a local file."""
    problems = []
    with launch_chromium() as browser, browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
        yield page, problems


@pytest.fixture
def open_page(tab):
    page, problems = tab

    def load_file(path, fragment=""):
        """If `path` is already open, only the fragment changes, which is much faster than loading it again."""
        page.set_viewport_size({"width": 1400, "height": 600})
        page.goto(f"{Path(path).resolve().as_uri()}#{fragment}")
        page.wait_for_selector("#selection b")
        page.evaluate("new Promise(requestAnimationFrame)")  # the hashchange event is asynchronous
        return page

    problems.clear()
    yield load_file
    assert not problems


@pytest.fixture
def page(open_page, report_file):
    return open_page(report_file)


def read_cells(page, table):
    return page.eval_on_selector_all(
        f"#{table} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.textContent))"
    )


def read_column(page, table, column):
    return [row[column].strip() for row in read_cells(page, table)]


def read_view(page):
    """The visible text, and the values of the controls."""
    page.wait_for_selector("#selection b", state="attached")
    return page.evaluate(
        "[document.body.innerText, ...[...document.querySelectorAll('input, select')].map(control => control.value)]"
    )


def count_selected(page):
    return int(page.inner_text("#selection b").split()[0])


def export_csv(page):
    with page.expect_download() as download:
        page.click("#export")
    return Path(download.value.path()).read_bytes().decode("utf-8-sig")


def list_clipped_elements(page):
    """The table cells, controls and figures that extend past the window, or whose content does not fit them."""
    return page.eval_on_selector_all(
        "html, dialog, th, td, select, input, figure",
        """all => all.filter(e => e.getBoundingClientRect().right > innerWidth
                                  || (!e.matches('select, input') && e.scrollWidth > e.clientWidth + 1))
                     .map(e => e.tagName + ' ' + e.textContent.slice(0, 40))""",
    )


def test_search_matches_whole_words_phrases_and_ids(page):
    for query, rows in [
        ("on", [0]),
        ("left of", [2]),
        ("of left", []),
        ("dog, left,", [2, 3]),
        ("猫", [4]),
        ("caf", []),
        ("cafe\u0301", [5]),
        ("(c++)", [5]),
        ("pony, horse", [1]),
        ("cup, Red Fox", [0]),
        (str(FIRST_ID + 3), [3]),
        (str(FIRST_ID + 3)[:-1], []),
        ("1001", [2, 3]),
        ("COCO_val2014_000000001001.jpg", [2, 3]),
        ("100", []),
    ]:
        page.fill("#search", query)
        assert read_column(page, "questions", 0) == [TEXTS[row] for row in rows], query
    assert page.inner_text("#confusions-about") == page.inner_text("#page") == "No question matches these filters."
    assert page.is_disabled("#export")


def test_reload_link_and_history_restore_the_view(page, open_page, report_file):
    initial_view = read_view(page)
    page.select_option("#baseline", index=2)
    page.click("#sort-3")
    page.select_option("#type-0", label=MARKUP)
    page.select_option("#order", label="Most confident first")
    page.select_option("#outcome", label="Right, in full or part")
    page.click("#next-page")
    list_view = read_view(page)
    page.locator("#questions tbody tr").first.click()
    page.keyboard.press("ArrowRight")
    dialog_view = read_view(page)
    assert "Question id" in dialog_view[0] and "26 to 27" in list_view[0]

    page.reload()
    assert read_view(page) == dialog_view
    fragment = page.url.partition("#")[2]
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    assert read_view(page) == list_view
    assert read_view(open_page(shutil.copy(report_file, "sent.html"), fragment)) == dialog_view

    open_page("sent.html").locator("#search").press_sequentially("on")
    assert page.url.endswith("#search=on")
    page.go_back()
    page.get_by_text("60 of 60").wait_for()
    assert read_view(page) == initial_view


def test_invalid_parts_of_a_link_are_named_and_ignored(open_page, report_file):
    page = open_page(report_file, "run=<i>gone&page=0&constructor=1&show=wrong&question=7")
    assert page.inner_text("#link-warning").endswith(": run=<i>gone, page=0, constructor=1, question=7")
    assert count_selected(page) == 10


def test_export_has_every_filtered_row_and_escapes_like_the_python_writer(page):
    page.select_option("#type-0", label=MARKUP)
    header = ["question_id", "image_id", "question", "truth", "question_type"]
    header += [f"{name} {field}" for name in RUN_NAMES for field in ("answer", "confidence", "score")]
    expected = [header]
    for row in range(30):
        expected.append([FIRST_ID + row, 1000 + row // 2, TEXTS[row], TRUTHS[row], MARKUP])
        for answers in ANSWERS:
            expected[-1] += [answers[row], f"{row * 7 % 60 / 100:g}", int(answers[row] == TRUTHS[row])]
    text = export_csv(page)
    assert text == format_csv_rows(expected)
    assert '"\'=1+1, ""quoted""\nsecond line"' in text and ",-5," in text and ",'=<i>sees answer," in text
    assert read_cells(page, "questions")[1][2] == "✓\u00a0horse (7%)"


def test_types_sort_and_the_selected_run_stays_selected(page):
    assert read_column(page, "types", 0) == [MARKUP, "animal", "(none)"]
    page.press("#sort-2", "Enter")
    assert read_column(page, "types", 2) == ["10.0", "66.7", "100.0"]
    page.keyboard.press("Enter")  # the header keeps the focus
    assert read_column(page, "types", 0) == ["(none)", MARKUP, "animal"]

    page.locator("#types").get_by_role("button", name="animal").press("Enter")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "search"
    page.select_option("#outcome", label="Wrong")
    assert page.inner_text("#selection") == "18 of 60 questions where blind is wrong"
    page.click("#clear")
    assert page.locator("th.selected button").all_inner_texts() == ["blind", "blind"]

    page.locator("#types tbody tr").first.locator("td").nth(3).click()
    page.select_option("#outcome", label="Wrong")
    assert page.inner_text("#selection") == "1 of 60 questions where =<i>sees is wrong"
    page.select_option("#min-questions", label="30 questions")
    assert read_column(page, "types", 0) == [MARKUP]


def test_overview_cells_and_confusions_link_to_their_questions(page):
    assert read_cells(page, "runs")[1][2] == "+36.67*"
    page.select_option("#baseline", index=1)
    assert [read_cells(page, "runs")[0][column] for column in (2, 5, 6)] == [
        "\u221236.67*",
        "3 questions",
        "25 questions",
    ]
    page.get_by_role("button", name="25 questions").click()
    assert page.inner_text("#selection") == "25 of 60 questions where blind is worse than =<i>sees"
    assert read_cells(page, "confusions") == [["horse", "red fox", "14"], ["<b>owl</b>", "red fox", "11"]]
    page.locator("#confusions tbody tr").first.click()
    assert read_column(page, "questions", 1) == ["horse"] * 14


def test_paging_stepping_and_ordering(page):
    page.click("#next-page")
    page.click("#next-page")
    assert page.inner_text("#page") == "51 to 60" and page.is_disabled("#next-page")
    page.locator("#questions tbody tr").first.click()
    page.keyboard.press("ArrowLeft")
    assert page.locator("dd").all_inner_texts() == ["horse", "animal", str(FIRST_ID + 49), "1024"]
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.id") == "question-49" and "question=" not in page.url

    for order, expected in (("Most confident first", range(59, 34, -1)), ("Least confident first", range(25))):
        page.select_option("#order", label=order)
        assert [int(re.search(r"(\d+)%", cell)[1]) for cell in read_column(page, "questions", 2)] == list(expected)


def test_every_run_is_in_view_under_a_sticky_header_at_any_width(page):
    for width in (390, 700, 1024, 1400):
        page.set_viewport_size({"width": width, "height": 600})
        page.wait_for_function(f"() => document.body.matches('.stacked') === {str(width < 1024).lower()}")
        assert list_clipped_elements(page) == [], width
        row = page.locator("#questions tbody tr").nth(20)
        row.scroll_into_view_if_needed()
        headers = [cell.bounding_box() for cell in page.locator("#questions th.run").all()]
        assert [box["x"] for box in headers] == [cell.bounding_box()["x"] for cell in row.locator(".run").all()]
        assert all(box["y"] >= 0 and box["height"] < 100 for box in headers)


def test_user_text_is_not_parsed_as_html(page):
    page.fill("#search", "</script>")
    page.locator("#questions tbody tr").first.click()
    assert page.inner_text("#example-question") == page.inner_text("#caveats") == MARKUP
    assert page.locator("img, i, bdi *").count() == 0 and page.title() != "run"


def write_questions(fields, photo=""):
    """A dataset in `data`, whose 36 questions all have `fields`."""
    for split, images in (("train", range(24)), ("val", range(24, 36))):
        dump_json(Path(f"data/{split}.json"), [{"image_id": i, "question": "What is left?"} | fields for i in images])
    images = random_images(36, regions=2, first_id=0)
    write_store("data/regions.h5", [image._replace(photo=photo) for image in images])


def test_runs_with_photos_partial_scores_and_probes(open_page):
    write_questions({"answers": [1, 1, 0, 0]}, photo="photo.png")
    Image.new("RGB", (640, 480), "lime").save("data/photo.png")
    for name, graph in (("probed", "spatial"), ("other", "implicit")):
        relvqa.train(data="data", graph=graph, out=name, max_steps=1, **TINY)
    probes = relvqa.probe("probed", probes=["no-edges", "without:absent"])
    relvqa.report(["other", "probed"], "report.html", pictures=1)
    page = open_page("report.html")

    assert read_column(page, "runs", 1) == ["50.00", "50.00"]
    assert re.fullmatch(r"◐\s(true|false) \(\d+%\)", read_cells(page, "questions")[0][2])
    page.select_option("#probe-subset", label="left or right: left or right")
    changed = probes["probes"]["no-edges"]["changed"]
    expected = ["50.0", f"50.00.0{changed:.1f}% of answers change", probes["skipped"]["without:absent"]]
    assert read_column(page, "probes", 1) == expected
    assert page.inner_text("#probe-note").endswith(f"{probes['note']} Not probed: other.")

    page.set_viewport_size({"width": 390, "height": 600})
    page.get_by_text("picture", exact=True).click()
    assert "true (2), false (2)" in page.locator("dd").all_inner_texts()
    assert page.locator("figure img").count() == 2
    picture = page.locator("figure img").first
    pixels = np.array(Image.open(io.BytesIO(picture.screenshot())), int)
    assert (pixels[..., 1] > pixels[..., 0] + 60).mean() > 0.05  # the green photo
    assert picture.bounding_box()["width"] < 390
    picture.click()
    assert picture.bounding_box()["width"] > 800 and list_clipped_elements(page) == []


def test_single_run_with_multiple_choice(open_page):
    write_questions({"choices": ["a cup", "=a bowl"], "answer": "a cup"})
    relvqa.train(data="data", model="question-only", out="run", max_steps=1, **TINY)
    relvqa.report("run", "report.html", pictures=0)
    page = open_page("report.html")
    assert not any(map(page.is_visible, ("#baseline", "#run", "#probes", "th.selected")))
    assert "baseline" not in page.inner_text("#outcome")

    rows = list(csv.DictReader(io.StringIO(export_csv(page))))
    assert [row["run answer"].lstrip("'") for row in rows] == relvqa.predict("run").answers
    page.locator("#questions tbody tr").first.click()
    assert set(page.locator("dd").nth(1).inner_text().split(" | ")) == {"a cup", "=a bowl"}
