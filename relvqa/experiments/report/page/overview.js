// The top of the page: the caveats, the scores and the paired tests.

function showHeader() {
  document.title = `${data.dataset}: relvqa report`;
  byId("title").append("Results on ", createText(data.dataset));
  const questions = formatQuantity(allRows.length, "question");
  const images = formatQuantity(data.images.table.length, "image");
  byId("subtitle").append(`The ${data.split} split: ${questions} about ${images}`);
  byId("caveats").append(...data.caveats.map((caveat) => h("li", caveat)));
  byId("version").append(`Written by relvqa ${data.version}.`);
}

function createComparisonCells(run, baseline) {
  if (run === baseline) return [h("td.number.muted", "baseline"), h("td"), h("td"), h("td"), h("td")];
  const entry = findPairEntry(data.differences, run, baseline);
  const isReversed = entry.run !== run.name;
  const difference = isReversed ? -entry.difference : entry.difference;
  const bounds = [difference - entry.ci95, difference + entry.ci95].map((bound) => formatSigned(bound, 2));
  const createLinkCell = (show, questionCount) => {
    const select = () => showQuestions({ run: runs.indexOf(run), show });
    return h("td.number", createButton("button.link", select, formatQuantity(questionCount, "question")));
  };
  return [
    h("td.number", entry.difference === null ? "n/a" : createDifferenceLabel(difference, 2, entry.p)),
    h("td.number", entry.p === null ? "" : bounds.join(" to ")),
    h("td.number", entry.p === null ? "not tested" : formatPValue(entry.p)),
    createLinkCell("better", isReversed ? entry.worse : entry.better),
    createLinkCell("worse", isReversed ? entry.better : entry.worse),
  ];
}

function showRuns() {
  const compared = hasMultipleRuns ? ["Difference", "95% interval", "p", "Better on", "Worse on"] : [];
  const header = [h("th", "Run"), h("th", "Accuracy"), ...compared.map((name) => h("th.number", name))];
  const rows = runs.map((run) =>
    h(
      "tr",
      h("td", createRunLabel(run), h("div.note", run.description)),
      h("td", h("div.score", h("b.large", run.accuracy.toFixed(2)), createBar(run.accuracy, run))),
      ...(hasMultipleRuns ? createComparisonCells(run, getBaselineRun()) : []),
    ),
  );
  fillTable(byId("runs"), header, rows);
  bindSelect(byId("baseline"), "baseline", [...runNames.entries()], FIRST_PAGE);
}

function setUpOverview() {
  showHeader();
  subscribe(["baseline"], showRuns);
}
