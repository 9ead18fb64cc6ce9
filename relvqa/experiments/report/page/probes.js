// The table of probes, which probe_table.py writes.

function createProbeCell({ effects, reason }, run) {
  if (!effects) return h("td.run.note", createText(reason));
  const { accuracy, difference, p, changed } = effects[view.probesOn];
  const score = createScore(accuracy, run, createDifferenceLabel(difference, 1, p));
  return h("td.run", score, h("div.note", `${changed.toFixed(1)}% of answers change`));
}

function showProbes() {
  const { subsets, unmodified, rows } = data.probes;
  const probedRuns = data.probes.runs.map((index) => runs[index]);
  const createRow = (name, description, cells) =>
    h("tr", h("td", createText(name), h("div.note", createText(description))), ...cells);
  const scores = unmodified.map((bySubset) => bySubset[view.probesOn]);
  const firstCells = probedRuns.map((run, column) => h("td.run", createScore(scores[column].accuracy, run, null)));
  fillTable(
    byId("probes"),
    [h("th", "Probe"), ...probedRuns.map((run) => h("th.run", createRunLabel(run)))],
    [
      createRow("unmodified", formatQuantity(scores[0].questions, "question"), firstCells),
      ...rows.map(({ name, description, cells }) =>
        createRow(name, description, cells.map((cell, column) => createProbeCell(cell, probedRuns[column]))),
      ),
    ],
  );
  bindSelect(byId("probe-subset"), "probesOn", [...subsets.entries()]);
}

function setUpProbes() {
  byId("probe-section").hidden = !data.probes;
  if (!data.probes) return;
  const unprobedNames = runNames.filter((_, index) => !data.probes.runs.includes(index));
  byId("probe-note").append(data.probes.note);
  if (unprobedNames.length) byId("probe-note").append(" Not probed: ", createText(unprobedNames.join(", ")), ".");
  subscribe(["probesOn"], showProbes);
}
