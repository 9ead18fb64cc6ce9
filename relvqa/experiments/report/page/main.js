// render.py concatenates the scripts into one module, with this file last.

const MAX_PAGE_WIDTH = 1320; // pixels, as in page.css
const LABEL_COLUMNS_WIDTH = 420;
const RUN_COLUMN_WIDTH = 170;

/** If the runs' columns do not fit beside a row's name, the `stacked` layout puts them under it. */
function updateLayout() {
  const requiredWidth = LABEL_COLUMNS_WIDTH + RUN_COLUMN_WIDTH * runs.length;
  document.body.classList.toggle("stacked", Math.min(innerWidth, MAX_PAGE_WIDTH) < requiredWidth);
}

for (const element of document.querySelectorAll(".several")) element.hidden = !hasMultipleRuns;
setUpOverview();
setUpTypes();
setUpProbes();
setUpExplorer();
setUpExample();
byId("status").remove();
document.querySelector("main").hidden = false;

addEventListener("resize", updateLayout);
addEventListener("hashchange", loadViewFromUrl);
updateLayout();
loadViewFromUrl();
if (listChangedKeys(FILTER_FIELDS).length && byId("link-warning").hidden) byId("explorer").scrollIntoView();
