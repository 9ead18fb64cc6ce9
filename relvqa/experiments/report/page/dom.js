// Element creation and number formatting. Strings become text nodes, so user text is never parsed as HTML.

const SIGNIFICANCE_LEVEL = 0.05;

const byId = (id) => document.getElementById(id);

/** Create an element in hyperscript notation, as in `h("td.number", "12")`. Null `children` are skipped. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== null));
  return element;
}

function createButton(selector, action, ...children) {
  const element = h(selector, ...children);
  element.type = "button";
  element.addEventListener("click", action);
  return element;
}

/** User text, isolated so that its writing direction does not affect adjacent text. */
const createText = (value) => h("bdi", value);

/** Each cell gets its column's title as `data-label`, for layouts that hide the header. */
function fillTable(table, header, rows) {
  for (const row of rows) header.forEach((title, column) => (row.cells[column].dataset.label = title.textContent));
  table.style.setProperty("--run-count", header.filter((title) => title.matches(".run")).length);
  table.replaceChildren(h("thead", h("tr", ...header)), h("tbody", ...rows));
}

function createRunLabel(run) {
  const dot = h("span.dot");
  dot.style.background = run.color;
  const label = h("span.run-name", dot, createText(run.name));
  label.title = run.name; // a column header truncates a long name
  return label;
}

function createBar(percent, run) {
  const filled = h("span");
  filled.style.width = `${percent}%`;
  filled.style.background = run.color;
  return h("span.bar", filled);
}

function createDifferenceLabel(difference, digits, p) {
  const isSignificant = p !== null && p < SIGNIFICANCE_LEVEL;
  const className = !isSignificant ? "muted" : difference > 0 ? "gain" : "loss";
  const star = h("span.star", isSignificant ? "*" : "");
  const label = h(`span.difference.${className}`, formatSigned(difference, digits), star);
  label.title = p === null ? "Not tested" : `p: ${formatPValue(p)}`;
  return label;
}

/** An accuracy with its bar. `differenceLabel` may be null. */
function createScore(percent, run, differenceLabel) {
  const value = h("span.value", percent.toFixed(1));
  return h("div.score", value, createBar(percent, run), differenceLabel ?? h("span.difference"));
}

const formatCount = (value) => value.toLocaleString("en-US");
const formatQuantity = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
const formatSigned = (value, digits) => ["−", "", "+"][Math.sign(value) + 1] + Math.abs(value).toFixed(digits);
const formatPValue = (p) => (p < 0.001 ? "< 0.001" : p.toPrecision(2));
const formatColumnName = (name) => (name.charAt(0).toUpperCase() + name.slice(1)).replaceAll("_", " ");
