// The data that content.py writes, and its outcome filters and sort orders.
// A question is identified by its row index.

const COLORS = ["#3b76c4", "#e08a1e", "#8e5fc9", "#1b9e9e", "#c9589b", "#8a8f2a", "#96664a", "#6f7a8a"];

async function decodeContent(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await decodeContent(byId("content").textContent);
const { runs, types } = data;
const hasMultipleRuns = runs.length > 1;
const allRows = Array.from(data.ids.keys());
const picturedRows = new Set(runs.flatMap((run) => Object.keys(run.pictures).map(Number)));

runs.forEach((run, index) => {
  run.color = COLORS[index % COLORS.length];
});
for (const type of types) {
  type.codesByFrequency = Array.from(type.counts.keys()).sort((a, b) => type.counts[b] - type.counts[a]);
}

const getText = (column, row) => column.table[column.codes[row]];
const getScore = (run, row) => run.score[row] / data.scoreScale;
const getTypeName = (type, code) => type.table[code] || "(none)";

/** The item of `entries` that compares the two runs of `pair`, in either order. */
function findPairEntry(entries, ...pair) {
  const names = pair.map((run) => run.name);
  return entries.find((entry) => names.includes(entry.run) && names.includes(entry.against));
}

// Each `test` takes the selected run and the baseline, and returns a predicate on rows.
// A `clause` follows the name of the selected run, in the summary of the list.
const COMPARISONS = {
  better: {
    label: "Better than the baseline",
    clause: "is better than",
    usesBaseline: true,
    test: (run, baseline) => (row) => run.score[row] > baseline.score[row],
  },
  worse: {
    label: "Worse than the baseline",
    clause: "is worse than",
    usesBaseline: true,
    test: (run, baseline) => (row) => run.score[row] < baseline.score[row],
  },
  scoresDiffer: {
    label: "The runs’ scores differ",
    test: () => (row) => runs.some((run) => run.score[row] !== runs[0].score[row]),
  },
  answersDiffer: {
    label: "The runs’ answers differ",
    test: () => (row) => runs.some((run) => run.answer[row] !== runs[0].answer[row]),
  },
  allWrong: { label: "Every run is wrong", test: () => (row) => runs.every((run) => run.score[row] === 0) },
};
const OUTCOMES = {
  all: { label: "All questions", test: () => () => true },
  right: { label: "Right, in full or part", clause: "is right", test: (run) => (row) => run.score[row] > 0 },
  wrong: { label: "Wrong", clause: "is wrong", test: (run) => (row) => run.score[row] === 0 },
  ...(hasMultipleRuns ? COMPARISONS : {}),
  pictured: { label: "With a picture", test: () => (row) => picturedRows.has(row) },
};

const rowsPicturedFirst = [...picturedRows].concat(allRows.filter((row) => !picturedRows.has(row)));
const concatenate = (arrays) => [].concat(...arrays); // much faster than `flat`
const ORDERS = {
  pictured: { label: "Pictures first", rows: () => rowsPicturedFirst },
  file: { label: "As in the data", rows: () => allRows },
  sure: { label: "Most confident first", rows: (run) => concatenate(bucketByConfidence(run).reverse()) },
  unsure: { label: "Least confident first", rows: (run) => concatenate(bucketByConfidence(run)) },
};

/** A bucket sort of the rows by the integer confidence of `run`. */
function bucketByConfidence(run) {
  const rows = Array.from({ length: 101 }, () => []);
  for (const row of allRows) rows[run.confidence[row]].push(row);
  return rows;
}

function computeAccuracy(rows, run) {
  return (100 * rows.reduce((sum, row) => sum + run.score[row], 0)) / data.scoreScale / rows.length;
}

/** The `maxCount` most frequent pairs of a ground truth and a predicted answer with a score of 0. */
function countConfusions(rows, run, maxCount) {
  const size = data.answers.length;
  const counts = new Map();
  for (const row of rows) {
    if (run.score[row] > 0) continue;
    const pair = data.truth[row] * size + run.answer[row];
    counts.set(pair, (counts.get(pair) ?? 0) + 1);
  }
  return [...counts]
    .sort((a, b) => b[1] - a[1])
    .slice(0, maxCount)
    .map(([pair, count]) => ({ truth: Math.floor(pair / size), answer: pair % size, count }));
}
