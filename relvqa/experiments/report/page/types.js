// The table of scores by type.

const TYPE_ROWS_STEP = 100;
const MIN_QUESTION_COUNTS = [1, 10, 30, 100];

/** The codes of `type` that have enough questions, in the view's order. Ties stay in order of frequency. */
function sortTypeCodes(type) {
  const sign = view.direction === "ascending" ? 1 : -1;
  const values = [type.table, type.counts, ...type.accuracies][SORT_COLUMNS.indexOf(view.sort)];
  const compare = view.sort === "type" ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const codes = type.codesByFrequency.filter((code) => type.counts[code] >= view.minQuestions);
  return codes.sort((a, b) => sign * compare(values[a], values[b]));
}

/** A header that sorts by `SORT_COLUMNS[column]`, in reverse at a second click. It also applies `changes`. */
function createSortHeader(selector, column, label, changes = {}) {
  const sort = SORT_COLUMNS[column];
  const isSorted = view.sort === sort;
  const isAscending = isSorted ? view.direction === "descending" : sort !== "questions";
  const direction = isAscending ? "ascending" : "descending";
  const button = createButton("button.sort", () => updateView({ sort, direction, ...changes }), label);
  button.id = `sort-${column}`;
  const header = h(selector, button);
  header.ariaSort = isSorted ? view.direction : null;
  return header;
}

function createTypeCell(type, code, run) {
  const baseline = getBaselineRun();
  const getAccuracy = (item) => type.accuracies[runs.indexOf(item)][code];
  let difference = null;
  if (run !== baseline && findPairEntry(data.differences, run, baseline).difference !== null) {
    const p = findPairEntry(type.tests, run, baseline).p[code] ?? null;
    difference = createDifferenceLabel(getAccuracy(run) - getAccuracy(baseline), 1, p);
  }
  const cell = h("td.run.clickable", createScore(getAccuracy(run), run, difference));
  cell.addEventListener("click", () => showQuestions({ [TYPE_KEYS[view.tab]]: code, run: runs.indexOf(run) }));
  return markSelectedRun(cell, run);
}

function createTypeRow(type, code) {
  const name = createText(getTypeName(type, code));
  return h(
    "tr",
    h("td", createButton("button.link", () => showQuestions({ [TYPE_KEYS[view.tab]]: code }), name)),
    h("td.number", formatCount(type.counts[code])),
    ...runs.map((run) => createTypeCell(type, code, run)),
  );
}

function showTypes() {
  const type = types[view.tab];
  const codes = sortTypeCodes(type);
  const header = [
    createSortHeader("th", 0, formatColumnName(type.name)),
    createSortHeader("th.number", 1, "Questions"),
    ...runs.map((run, index) =>
      markSelectedRun(createSortHeader("th.run", 2 + index, createRunLabel(run), { run: index }), run),
    ),
  ];
  const rows = codes.slice(0, view.typeRows).map((code) => createTypeRow(type, code));
  fillTable(byId("types"), header, rows);

  const hiddenCount = codes.length - rows.length;
  byId("more-types").hidden = hiddenCount === 0;
  byId("more-types").textContent =
    `Show ${hiddenCount > TYPE_ROWS_STEP ? `${TYPE_ROWS_STEP} of ` : ""}the other ${formatCount(hiddenCount)}`;
  byId("no-types").hidden = rows.length > 0;
}

function showTypeControls() {
  const tabs = types.map((type, tab) => {
    const select = () => updateView({ tab, typeRows: INITIAL_TYPE_ROWS });
    const button = createButton("button", select, formatColumnName(type.name));
    button.id = `tab-${tab}`;
    button.ariaPressed = tab === view.tab;
    return button;
  });
  byId("type-tabs").replaceChildren(...tabs);
  byId("type-tabs").hidden = tabs.length === 1;
  const counts = [...new Set([...MIN_QUESTION_COUNTS, view.minQuestions])];
  bindSelect(byId("min-questions"), "minQuestions", counts.map((count) => [count, formatQuantity(count, "question")]));
}

function setUpTypes() {
  byId("min-images").append(data.minImages);
  byId("more-types").addEventListener("click", () => {
    const rowCount = view.typeRows;
    updateView({ typeRows: rowCount + TYPE_ROWS_STEP });
    byId("types").tBodies[0].rows[rowCount].querySelector("button").focus();
  });
  subscribe(["tab", "minQuestions"], showTypeControls);
  subscribe(["baseline", "run", "tab", "sort", "direction", "minQuestions", "typeRows"], showTypes);
}
