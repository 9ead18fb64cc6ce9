// The CSV export. Formulas are escaped by the rule of utils/spreadsheet.py.

const FORMULA = /^['\s\x1c-\x1f\x85]*[-+=@\uff0d\uff0b\uff1d\uff20].|^'*[\t\r]/s;
const NUMBER = /^[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?%?$/;
const BYTE_ORDER_MARK = "\ufeff"; // Excel needs it to detect UTF-8

function formatCsvCell(value) {
  if (typeof value === "number") return value;
  const text = FORMULA.test(value) && !NUMBER.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

const formatCsvLine = (cells) => `${cells.map(formatCsvCell).join(",")}\r\n`;

function formatCsv(rows) {
  const columns = [
    ["question_id", (row) => data.ids[row]],
    ["image_id", (row) => getText(data.images, row)],
    ["question", (row) => getText(data.texts, row)],
    ["truth", (row) => data.answers[data.truth[row]]],
    ...[...data.details, ...types].map((column) => [column.name, (row) => getText(column, row)]),
    ...runs.flatMap((run) => [
      [`${run.name} answer`, (row) => data.answers[run.answer[row]]],
      [`${run.name} confidence`, (row) => run.confidence[row] / 100],
      [`${run.name} score`, (row) => getScore(run, row)],
    ]),
  ];
  const lines = rows.map((row) => formatCsvLine(columns.map(([, getValue]) => getValue(row))));
  return formatCsvLine(columns.map(([name]) => name)) + lines.join("");
}

function downloadCsv(rows) {
  const link = h("a");
  link.download = "questions.csv";
  link.href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, formatCsv(rows)], { type: "text/csv" }));
  link.click();
  URL.revokeObjectURL(link.href);
}
