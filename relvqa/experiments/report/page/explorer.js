// The filters, the questions that pass them, and their confusions. Only one page of rows is ever in the document.

const PAGE_SIZE = 25;
const MAX_CONFUSIONS = 15;
const MAX_MENU_TYPES = 200; // in a filter's menu; the table of scores links to the other types
const NO_MATCH = "No question matches these filters.";
const FIRST_PAGE = { page: 1 };

let selectedRows = [];

const hasConfusion = () => view.truth !== null && view.answer !== null;
const getPageCount = () => Math.max(1, Math.ceil(selectedRows.length / PAGE_SIZE));
const getPage = () => Math.min(view.page, getPageCount());

/** The rows that pass every filter of the view, in its order. */
function selectRows() {
  const run = getSelectedRun();
  const tests = [OUTCOMES[view.show].test(run, getBaselineRun())];
  types.forEach((type, index) => {
    const code = view[TYPE_KEYS[index]];
    if (code !== null) tests.push((row) => type.codes[row] === code);
  });
  if (hasConfusion()) {
    tests.push((row) => data.truth[row] === view.truth && run.answer[row] === view.answer && run.score[row] === 0);
  }
  if (view.search) tests.push(createSearchFilter(view.search));
  return tests.reduce((rows, test) => rows.filter(test), ORDERS[view.order].rows(run));
}

/** Apply `changes`, and move the scroll position and the keyboard focus to the questions. */
function filterQuestions(changes) {
  updateView({ ...FIRST_PAGE, ...changes });
  byId("explorer-title").focus({ preventScroll: true });
  byId("explorer").scrollIntoView();
}

/** Replace all filters by `filters`, as for a cell of the overview. The run stays, unless `filters` selects one. */
function showQuestions(filters) {
  filterQuestions({ ...getInitialValues(FILTER_FIELDS), ...filters });
}

function listTypeOptions(type, selectedCode) {
  const codes = new Set([null, ...type.codesByFrequency.slice(0, MAX_MENU_TYPES), selectedCode]);
  return [...codes].map((code) => [code, code === null ? "Any" : getTypeName(type, code)]);
}

function showFilters() {
  const listOptions = (items) => Object.entries(items).map(([key, item]) => [key, item.label]);
  if (byId("search").value !== view.search) byId("search").value = view.search; // a write would interrupt an IME
  bindSelect(byId("run"), "run", [...runNames.entries()], FIRST_PAGE);
  bindSelect(byId("outcome"), "show", listOptions(OUTCOMES), FIRST_PAGE);
  bindSelect(byId("order"), "order", listOptions(ORDERS), FIRST_PAGE);
  TYPE_KEYS.forEach((key, index) => {
    bindSelect(byId(`type-${index}`), key, listTypeOptions(types[index], view[key]), FIRST_PAGE);
  });
}

function showSelection() {
  const run = getSelectedRun();
  const { clause, usesBaseline } = OUTCOMES[view.show];
  const count = `${formatCount(selectedRows.length)} of ${formatQuantity(allRows.length, "question")}`;
  const summary = h("span", h("b", count));
  if (clause) summary.append(" where ", createRunLabel(run), ` ${clause}`);
  if (usesBaseline) summary.append(" ", createRunLabel(getBaselineRun()));
  const parts = [summary];
  if (hasConfusion()) {
    const [truth, answer] = [view.truth, view.answer].map((code) => createText(data.answers[code]));
    const remove = () => filterQuestions({ truth: null, answer: null });
    parts.push(createButton("button.chip", remove, truth, " answered as ", answer, " ×"));
  }
  if (usesBaseline && run === getBaselineRun()) {
    parts.push(h("span.muted", "This run is the baseline; choose another."));
  }
  byId("selection").replaceChildren(...parts);
  byId("export").disabled = !selectedRows.length;
}

function showConfusions() {
  const confusions = countConfusions(selectedRows, getSelectedRun(), MAX_CONFUSIONS);
  const rows = confusions.map(({ truth, answer, count }) => {
    const row = h(
      "tr.clickable",
      h("td", h("button.link", createText(data.answers[truth]))),
      h("td", createText(data.answers[answer])),
      h("td.number", formatCount(count)),
    );
    row.addEventListener("click", () => filterQuestions({ truth, answer }));
    return row;
  });
  const header = [h("th", "Truth"), h("th", "Answer"), h("th.number", "Times")];
  fillTable(byId("confusions"), header, rows);
  byId("confusions").hidden = !confusions.length;
  const suffix = confusions.length ? ", among these questions" : " gets none of these questions wrong.";
  const description = selectedRows.length ? [createRunLabel(getSelectedRun()), suffix] : [NO_MATCH];
  byId("confusions-about").replaceChildren(...description);
}

/** A column header with the accuracy of `run` on the selected rows. A click selects the run. */
function createRunHeader(run, index) {
  const button = createButton("button.plain", () => updateView({ ...FIRST_PAGE, run: index }), createRunLabel(run));
  button.id = `run-${index}`;
  button.ariaPressed = index === view.run;
  const accuracy = h("div.accuracy", `accuracy ${computeAccuracy(selectedRows, run).toFixed(1)}`);
  return markSelectedRun(h("th.run", button, accuracy), run);
}

function createQuestionRow(row) {
  const badge = picturedRows.has(row) ? h("span.badge", "picture") : null;
  const button = h("button.plain", createText(getText(data.texts, row)), " ", badge);
  button.id = `question-${row}`;
  const answers = runs.map((run) => {
    const confidence = h("span.confidence", `(${run.confidence[row]}%)`);
    return markSelectedRun(h("td.run", createAnswerLabel(run, row), " ", confidence), run);
  });
  const element = h("tr.clickable", h("td", button), h("td", createText(data.answers[data.truth[row]])), ...answers);
  element.addEventListener("click", () => updateView({ question: row }));
  return element;
}

function showPage() {
  const first = (getPage() - 1) * PAGE_SIZE;
  const rows = selectedRows.slice(first, first + PAGE_SIZE).map(createQuestionRow);
  fillTable(byId("questions"), [h("th", "Question"), h("th", "Truth"), ...runs.map(createRunHeader)], rows);
  byId("questions").hidden = !rows.length;
  const range = `${formatCount(first + 1)} to ${formatCount(first + rows.length)}`;
  byId("page").textContent = rows.length ? range : NO_MATCH;
  byId("previous-page").ariaDisabled = getPage() === 1;
  byId("next-page").ariaDisabled = getPage() === getPageCount();
}

function stepPage(step) {
  const page = getPage() + step;
  if (page >= 1 && page <= getPageCount()) updateView({ page });
}

function setUpExplorer() {
  types.forEach((type, index) => {
    const select = h("select");
    select.id = `type-${index}`;
    byId("type-filters").append(h("label", formatColumnName(type.name), select));
  });
  byId("search").addEventListener("input", ({ target }) => {
    const replace = Boolean(view.search && target.value); // one history entry for a search, not one for each key
    updateView({ ...FIRST_PAGE, search: target.value }, { replace });
  });
  byId("filters").addEventListener("submit", (event) => event.preventDefault());
  byId("clear").addEventListener("click", () => updateView({ ...FIRST_PAGE, ...getInitialValues(FILTER_FIELDS) }));
  byId("export").addEventListener("click", () => downloadCsv(selectedRows));
  byId("previous-page").addEventListener("click", () => stepPage(-1));
  byId("next-page").addEventListener("click", () => stepPage(1));

  const keys = ["baseline", "run", "order", ...Object.keys(FILTER_FIELDS)];
  subscribe(keys, () => {
    selectedRows = selectRows();
    showFilters();
    showSelection();
    showConfusions();
  });
  subscribe([...keys, "page"], showPage);
}
