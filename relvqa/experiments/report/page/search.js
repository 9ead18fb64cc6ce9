// The search: phrases of whole words, and ids.

// A character that continues a word. Scripts that are written without spaces have no detectable word boundary.
const UNSPACED_SCRIPTS = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"];
const WORD_CHARACTER = `[[\\p{L}\\p{M}\\p{N}]--[${UNSPACED_SCRIPTS.map((name) => `\\p{scx=${name}}`).join("")}]]`;
const ENDS_IN_WORD = new RegExp(`${WORD_CHARACTER}$`, "v");
const STARTS_WITH_WORD = new RegExp(`^${WORD_CHARACTER}`, "v");

const normalizeText = (text) => text.normalize().toLowerCase();
const searchTexts = data.texts.table.map(normalizeText);
const searchAnswers = data.answers.map(normalizeText);

/** A predicate on normalized texts: the words of `phrase` occur whole, adjacent and in order. */
function createPhraseTest(phrase) {
  const words = normalizeText(phrase).split(/\s+/);
  const start = STARTS_WITH_WORD.test(phrase) ? `(?<!${WORD_CHARACTER})` : "";
  const end = ENDS_IN_WORD.test(phrase) ? `(?!${WORD_CHARACTER})` : "";
  const pattern = new RegExp(start + words.map(RegExp.escape).join("\\s+") + end, "v");
  return (text) => text.includes(words[0]) && pattern.test(text); // `includes` rejects most texts faster
}

/** A predicate on rows: `id` is the question's id, its image's id, or the name of its image's file. */
function createIdFilter(id) {
  const stem = id.replace(new RegExp(`${data.photoSuffix}$`, "i"), "");
  const number = stem.match(new RegExp(`^${data.numberedImage}$`))?.[1];
  const images = [id, number ?? stem].map((name) => data.images.table.indexOf(name));
  const idRow = data.ids.indexOf(id);
  return (row) => row === idRow || images.includes(data.images.codes[row]);
}

/** A predicate on rows: `term` is an id, or a phrase in the question, the ground truth or a run's answer. */
function createTermFilter(term) {
  const hasPhrase = createPhraseTest(term);
  const inText = searchTexts.map(hasPhrase);
  const inAnswer = searchAnswers.map(hasPhrase);
  const hasId = createIdFilter(term);
  return (row) =>
    inText[data.texts.codes[row]] ||
    inAnswer[data.truth[row]] ||
    runs.some((run) => inAnswer[run.answer[row]]) ||
    hasId(row);
}

/** A predicate on rows: every comma-separated term of `query` matches, or the whole `query` is an id. */
function createSearchFilter(query) {
  const terms = query.split(",").map((term) => term.trim());
  const filters = terms.filter(Boolean).map(createTermFilter);
  const hasId = createIdFilter(query.trim());
  return (row) => filters.every((filter) => filter(row)) || hasId(row);
}
