"""A comparison's tables and plots in each file format."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy import stats

from relvqa.experiments.caveats import merge_caveats
from relvqa.experiments.compare.markup import Table, format_latex
from relvqa.experiments.compare.outputs import ComparisonResult, write_files
from relvqa.experiments.compare.table import Comparison
from relvqa.experiments.setups import get_prior_setup


def build_runs(accuracies, type_name="what", **changes):
    result = {"dataset": "d", "parameters": 1, "train_seconds": 1, "selected_on": None}
    result |= {"setup": get_prior_setup("type-prior"), "question_digests": {"val": "a"}} | changes
    return {
        seed: result
        | {"scores": {"val": {"accuracy": accuracy, "by_answer_type": {"other": 100 - accuracy}}}}
        | {"types": {"val": {"question_type": {type_name: [accuracy, 3]}}}}
        for seed, accuracy in enumerate(accuracies)
    }


def test_latex_has_booktabs_rules_and_bolds_ties_at_the_printed_precision():
    write_files(Comparison({"a": build_runs([9.0]), "b": build_runs([10.01]), "c": build_runs([9.99])}, ["b"]), Path())
    expected = r"""\begin{tabular}{lrrrrr}
\toprule
 &  & \multicolumn{2}{c}{val} & \multicolumn{1}{c}{vs b} &  \\
\cmidrule(lr){3-4}\cmidrule(lr){5-5}
model & seeds & all & other & gain & parameters \\
\midrule
a & 1 & 9.0 & \textbf{91.0} & $-$1.0 & 1 \\
b & 1 & \textbf{10.0} & 90.0 &  & 1 \\
c & 1 & \textbf{10.0} & 90.0 & +0.0 & 1 \\
\bottomrule
"""
    assert expected in Path("table.tex").read_text()
    assert r"what & 3 & 9.0 & \textbf{10.0} & \textbf{10.0} \\" in Path("types.tex").read_text()


def test_no_accuracy_is_bold_if_the_rows_were_scored_on_different_questions():
    results = {"a": build_runs([1.0]), "b": build_runs([2.0], question_digests={"val": "b"})}
    write_files(Comparison(results, ["a"]), Path())
    assert "textbf" not in Path("table.tex").read_text() + Path("types.tex").read_text()


def test_a_long_latex_table_is_split_without_losing_rows():
    text = format_latex(Table(["type"], [[f"row{index}"] for index in range(70)], "caption"))
    assert (text.count(r"\begin{table}"), text.count("row")) == (3, 70)


def test_a_caveat_of_most_rows_names_the_exceptions():
    caveats = {name: ["Common."] for name in "abcd"} | {"e": ["Rare."]}
    assert merge_caveats(caveats) == ["All except e: Common.", "e: Rare."]


def test_each_baseline_has_a_gain_and_a_paired_test():
    accuracies = {"a": [1.0, 2.0, 4.0], "b": [3.0, 3.0, 3.5], "c": [5.0, 7.0, 6.0]}
    summary = Comparison({name: build_runs(values) for name, values in accuracies.items()}, ["a", "b"])
    summary = summary.summarize_results()
    for baseline in "ab":
        row = summary["rows"][2]
        assert row[f"gain vs {baseline}"] == pytest.approx((18 - sum(accuracies[baseline])) / 3)
        assert row[f"p vs {baseline}"] == pytest.approx(stats.ttest_rel(accuracies["c"], accuracies[baseline]).pvalue)
    assert summary["table"][0][4:8] == ["gain vs a", "p vs a", "gain vs b", "p vs b"]
    assert summary["table"][1][4:7] == ["", "", "-0.8"]


@pytest.mark.curves
def test_user_text_stays_text_in_every_format_and_only_captions_have_the_caveats():
    name = r"=a|b_$\c&$<i>--"
    runs = build_runs([1.0], name, dataset="$x^$\x01", caveats=["Unfinished."])
    comparison = Comparison({name: runs}, [name])
    write_files(comparison, Path())
    for stem in ("table", "types"):
        assert "\n" + r"| =a\|b\_\$\\c\&\$\<i\>-- |" in Path(f"{stem}.md").read_text()
        latex = r"=a\textbar{}b\_\$\textbackslash{}c\&\$\textless{}i\textgreater{}-{}- &"
        assert "\n" + latex in Path(f"{stem}.tex").read_text()
    assert list(csv.reader(Path("types.csv").read_text().splitlines()))[1][2:4] == ["'" + name] * 2
    assert list(csv.reader(Path("table.csv").read_text().splitlines()))[1][0] == "'" + name
    page = ComparisonResult({"problems": [name]}, comparison.build_table())._repr_html_().replace("\x01", "")
    root = ElementTree.fromstring(f"<div>{page}</div>")
    assert ["".join(element.itertext()) for element in (root.find(".//td"), root[-1])] == [name, name]

    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert b"/Type3" not in Path("plot.pdf").read_bytes()
    ElementTree.parse("plot.svg")
    svg = Path("plot.svg").read_text()  # Matplotlib repeats each text in a comment
    assert "accuracy (%)" in svg and "Unfinished" not in svg and "Unfinished." in Path("plot.tex").read_text()
