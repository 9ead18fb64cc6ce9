"""The cost of a report's page at the size of VQA v2's val split, on generated questions and answers.

python benchmarks/report.py --questions 214354 --runs 3

It needs the `browser` extra and Chromium. Running the models and drawing are not included.
"""

import argparse
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from synthetic import ANSWERS, WORDS, question_lengths

from relvqa.data.questions.questions import Question, Questions
from relvqa.experiments.report.content import RunAnswers, build_page_content, compute_paired_differences
from relvqa.experiments.report.render import render_page
from relvqa.tasks.metrics import score_questions

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from chromium import launch_chromium

FILTERS = [
    ("search", "w1 w20"),
    ("search", "w1"),
    ("search", "w1, w20"),
    ("outcome", "scores differ"),
    ("order", "Most confident"),
    ("outcome", "All questions"),
    ("search", ""),
]
SET_FILTER = """([id, value]) => {
    const control = document.getElementById(id);
    if (control.options) control.selectedIndex = [...control.options].findIndex(({ text }) => text.includes(value));
    else control.value = value;
    control.dispatchEvent(new Event("input", { bubbles: true }));
    return new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
}"""


def sample_skewed(size: int, shape: int | tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Numbers below `size`, by Zipf's law."""
    weights = 1 / np.arange(1, size + 1)
    return random.choice(size, shape, p=weights / weights.sum())


def generate_runs(count: int, runs: int, random: np.random.Generator) -> tuple[Questions, list[RunAnswers]]:
    """Nearly every question has a text of its own, which is harder than real ones."""
    words = np.char.add("w", sample_skewed(WORDS, (count, 14), random).astype(str)).tolist()
    truth = sample_skewed(ANSWERS, count, random)
    votes = np.where(random.random((count, 10)) < 0.75, truth[:, None], sample_skewed(ANSWERS, (count, 10), random))
    names = np.array([f"answer {number}" for number in range(ANSWERS)], object)
    records = []
    for row, length in enumerate(question_lengths(count, random)):
        image = row * 3 // 16
        tags = {"answer_type": f"kind {truth[row] % 3}", "question_type": f"type {truth[row] % 65}"}
        text = " ".join(words[row][:length]) + "?"
        records.append(Question(1000 * image + row % 16, image, text, names[votes[row]].tolist(), tags))
    questions = Questions.from_records(records)

    answered = []
    for number in range(runs):
        answers = names[np.where(random.random(count) < 0.65, truth, sample_skewed(ANSWERS, count, random))].tolist()
        scores = score_questions(answers, questions.answers, "vqa")
        answered.append(RunAnswers(f"run-{number}", "generated", answers, random.random(count), scores))
    return questions, answered


def time_in_browser(path: Path) -> None:
    """The CPU time of the page's process, which other work on the machine does not lengthen."""
    with launch_chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(300_000)  # milliseconds
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def metric(name: str) -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(entry["value"] for entry in metrics if entry["name"] == name)

        page.goto(path.as_uri())
        page.wait_for_selector("#questions tbody tr")
        print(f"opening: {metric('ProcessTime'):.1f} s of CPU, {metric('JSHeapUsedSize') / 1e6:.0f} MB of heap")
        for control, value in FILTERS:
            start = metric("ProcessTime")
            page.evaluate(SET_FILTER, [control, value])
            print(f"{control} {value!r}: {1000 * (metric('ProcessTime') - start):.0f} ms of CPU")
        start = metric("ProcessTime")
        with page.expect_download() as download:
            page.click("#export")
        size = Path(download.value.path()).stat().st_size
        print(f"exporting: {metric('ProcessTime') - start:.1f} s of CPU, {size / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=214_354)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    questions, runs = generate_runs(options.questions, options.runs, np.random.default_rng(0))

    start = time.process_time()
    content = build_page_content(questions, "vqa", runs)
    content |= {"differences": compute_paired_differences(questions, runs), "dataset": "generated", "split": "val"}
    page = render_page(content | {"caveats": []})
    print(f"writing: {time.process_time() - start:.1f} s of CPU, {len(page) / 1e6:.1f} MB")
    with TemporaryDirectory() as directory:
        (path := Path(directory) / "report.html").write_bytes(page)
        time_in_browser(path)


if __name__ == "__main__":
    main()
