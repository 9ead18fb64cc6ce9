// The view: all state that the reader can change. The URL's fragment stores it, so that a link or a reload restores it.

const INITIAL_TYPE_ROWS = 10;
const TYPE_KEYS = types.map((type) => `type.${type.name}`);
const SORT_COLUMNS = ["type", "questions", ...runs.map((run) => `accuracy.${run.name}`)];

// A field converts its value to and from text. `parse` returns undefined for invalid text.

/** The value is an index into `names`. The URL holds the name, which stays valid if the report is written again. */
function createIndexField(names, initial = null) {
  const parse = (text) => (names.includes(text) ? names.indexOf(text) : undefined);
  return { initial, parse, format: (index) => names[index] };
}

function createEnumField(values, initial) {
  return { initial, parse: (text) => values.find((value) => value === text), format: String };
}

function createCountField(initial) {
  return { initial, parse: (text) => (/^[1-9]\d{0,8}$/.test(text) ? Number(text) : undefined), format: String };
}

const runNames = runs.map((run) => run.name);
const FILTER_FIELDS = {
  search: { initial: "", parse: String, format: String },
  show: createEnumField(Object.keys(OUTCOMES), "all"),
  ...Object.fromEntries(types.map((type, index) => [TYPE_KEYS[index], createIndexField(type.table)])),
  truth: createIndexField(data.answers), // with `answer`, a confusion
  answer: createIndexField(data.answers),
};
const FIELDS = {
  baseline: createIndexField(runNames, 0),
  run: createIndexField(runNames, runs.length - 1),
  tab: createIndexField(types.map((type) => type.name), 0),
  sort: createEnumField(SORT_COLUMNS, "questions"),
  direction: createEnumField(["ascending", "descending"], "descending"),
  minQuestions: createCountField(1),
  typeRows: createCountField(INITIAL_TYPE_ROWS),
  probesOn: createIndexField(data.probes?.subsets ?? [], 0),
  ...FILTER_FIELDS,
  order: createEnumField(Object.keys(ORDERS), "pictured"),
  page: createCountField(1),
  question: createIndexField(data.ids), // the row in the dialog
};

const getInitialValues = (fields) =>
  Object.fromEntries(Object.entries(fields).map(([key, field]) => [key, field.initial]));

let view = {};
const subscribers = [];

const getSelectedRun = () => runs[view.run];
const getBaselineRun = () => runs[view.baseline];
const listChangedKeys = (fields) => Object.keys(fields).filter((key) => view[key] !== fields[key].initial);

/** Call `render` with the previous view whenever one of `keys` changes. Subscribers run in order of subscription. */
function subscribe(keys, render) {
  subscribers.push({ keys, render });
}

function setView(next) {
  const previous = view;
  const focused = document.activeElement;
  view = next;
  for (const { keys, render } of subscribers) {
    if (keys.some((key) => view[key] !== previous[key])) render(previous);
  }
  if (!focused.isConnected) byId(focused.id)?.focus({ preventScroll: true }); // its replacement has the same id
}

/** Apply `changes`, and add a history entry. With `replace`, overwrite the current entry instead. */
function updateView(changes, { replace = false } = {}) {
  setView({ ...view, ...changes });
  const url = new URL(location);
  url.hash = new URLSearchParams(listChangedKeys(FIELDS).map((key) => [key, FIELDS[key].format(view[key])]));
  if (url.href !== location.href) history[replace ? "replaceState" : "pushState"](null, "", url);
  byId("link-warning").hidden = true;
}

function loadViewFromUrl() {
  const next = getInitialValues(FIELDS);
  const ignored = [];
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    const value = Object.hasOwn(FIELDS, key) ? FIELDS[key].parse(text) : undefined;
    if (value === undefined) ignored.push(`${key}=${text}`);
    else next[key] = value;
  }
  setView(next);
  byId("link-warning").hidden = !ignored.length;
  byId("link-warning").textContent = `Ignored in the link, as this report lacks them: ${ignored.join(", ")}`;
}

/** Make `select` show and set the view's `key`. `options` are [value, label] pairs; `changes` accompany a selection. */
function bindSelect(select, key, options, changes = {}) {
  select.replaceChildren(...options.map(([, label]) => new Option(label)));
  select.selectedIndex = options.findIndex(([value]) => value === view[key]);
  select.oninput = () => updateView({ ...changes, [key]: options[select.selectedIndex][0] });
}

/** Add the class that marks `element` as belonging to the selected run, if `run` is that run. */
function markSelectedRun(element, run) {
  element.classList.toggle("selected", hasMultipleRuns && run === getSelectedRun());
  return element;
}
