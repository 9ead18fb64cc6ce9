// The dialog that shows one question, with each run's answer and picture.

/** A run's answer, with a symbol and a color for correct, partly correct or wrong. */
function createAnswerLabel(run, row) {
  const score = getScore(run, row);
  const [className, sign] = score === 1 ? ["right", "✓"] : score > 0 ? ["partly", "◐"] : ["wrong", "✗"];
  const label = h(`span.answer.${className}`, `${sign}\u00a0`, createText(data.answers[run.answer[row]]));
  label.title = `Score: ${score}`;
  return label;
}

function createPicture(run, row) {
  const picture = h("img");
  picture.src = run.pictures[row];
  picture.alt = `What ${run.name} attended to`;
  const toggleSize = () => {
    const figure = button.closest("figure");
    button.ariaPressed = figure.classList.toggle("enlarged");
    figure.scrollIntoView({ block: "nearest" });
  };
  const button = createButton("button.plain", toggleSize, picture);
  button.ariaPressed = false;
  return h("div.picture", button);
}

function createRunFigure(run, row) {
  const note = h("span.note", `score ${getScore(run, row)}, confidence ${run.confidence[row]}%`);
  const caption = h("figcaption", createRunLabel(run), createAnswerLabel(run, row), note);
  return h("figure.card", caption, row in run.pictures ? createPicture(run, row) : null);
}

/** The index in `selectedRows` that is `step` from the open question, or null. A link may open an unlisted question. */
function findAdjacentIndex(step) {
  const index = selectedRows.indexOf(view.question);
  return index >= 0 && index + step in selectedRows ? index + step : null;
}

function openExample(row) {
  const fields = [
    ["Truth", data.answers[data.truth[row]]],
    ...data.details.map((detail) => [formatColumnName(detail.name), getText(detail, row)]),
    ...types.map((type) => [formatColumnName(type.name), getTypeName(type, type.codes[row])]),
    ["Question id", data.ids[row]],
    ["Image id", getText(data.images, row)],
  ];
  byId("example-question").replaceChildren(createText(getText(data.texts, row)));
  byId("example-facts").replaceChildren(
    ...fields.map(([name, value]) => h("div", h("dt", name), h("dd", createText(value)))),
  );
  byId("example-runs").replaceChildren(...runs.map((run) => createRunFigure(run, row)));
  byId("example-note").textContent = picturedRows.has(row)
    ? "Click a picture to enlarge it. Attention shows where a model looked, and does not prove why it answered."
    : "This question has no picture. To get one, give its id to relvqa report with --draw.";
  byId("previous-example").ariaDisabled = findAdjacentIndex(-1) === null;
  byId("next-example").ariaDisabled = findAdjacentIndex(1) === null;
  if (!byId("example").open) byId("example").showModal();
  else if (!byId("example").contains(document.activeElement)) byId("close-example").focus(); // it was on a picture
}

function showExample(previousView) {
  if (view.question !== null) return openExample(view.question);
  byId("example").close();
  byId(`question-${previousView.question}`)?.focus();
}

function stepExample(step) {
  const index = findAdjacentIndex(step);
  if (index === null) return;
  updateView({ question: selectedRows[index], page: Math.floor(index / PAGE_SIZE) + 1 }, { replace: true });
}

function setUpExample() {
  const dialog = byId("example");
  byId("previous-example").addEventListener("click", () => stepExample(-1));
  byId("next-example").addEventListener("click", () => stepExample(1));
  byId("close-example").addEventListener("click", () => updateView({ question: null }));
  dialog.addEventListener("cancel", () => updateView({ question: null })); // Escape, or a click outside
  dialog.addEventListener("keydown", (event) => {
    if (event.altKey || event.metaKey) return; // the browser's Back and Forward
    if (event.key === "ArrowLeft") stepExample(-1);
    if (event.key === "ArrowRight") stepExample(1);
  });
  subscribe(["question"], showExample);
}
