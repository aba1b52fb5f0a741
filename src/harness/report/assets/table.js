// Filtering and sorting the table of runs.
const table = byId("runs");
const headings = [...table.tHead.rows[0].cells];
const menus = [...byId("filters").querySelectorAll("select")];
const collator = new Intl.Collator("en", { numeric: true });
const TEXT_FIELDS = menus.map((menu) => menu.name);

// The text filter takes a column by its heading, with "_" for a space.
const filterName = (title) => title.toLowerCase().replaceAll(" ", "_");
const titlesByName = new Map(runs.flatMap((run) => Object.keys(run.fields)).map((title) => [filterName(title), title]));
titlesByName.set("limit", "bottleneck"); // its name in a run's summary

table.querySelectorAll("tr.run").forEach((row, index) => {
  const run = runs[index];
  const title = works.length > 1 ? works[run.work]?.title : "";
  run.row = row;
  run.searchable = [run.label, run.name, title, ...TEXT_FIELDS.map((field) => run.fields[field])].join("\n").toLowerCase();
});

// Return the test for one word of the text filter.
function wordTest(word) {
  const [, name, wanted] = word.match(/^([^=]+)=(.*)$/) ?? [];
  const title = titlesByName.get(name);
  if (!title) return (run) => run.searchable.includes(word);
  const valueOf = (run) => run.fields[title]?.toLowerCase();
  // "workers=1" must not find 16 workers, but "backend=dali" may find both DALI backends.
  const isWhole = /^[\d.,]+$/.test(wanted) || runs.some((run) => valueOf(run) === wanted);
  return (run) => (isWhole ? valueOf(run) === wanted : valueOf(run)?.includes(wanted));
}

// Show only the rows that pass the text filter and the menus, and return their runs.
function filterTable() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const menuTests = menus.filter((menu) => menu.value).map((menu) => (run) => run.fields[menu.name] === menu.value);
  const tests = [...words.map(wordTest), ...menuTests];
  for (const run of runs) run.row.hidden = !tests.every((test) => test(run));
  for (const body of table.tBodies) body.hidden = !body.querySelector("tr.run:not([hidden])");
  for (const menu of menus) menu.classList.toggle("chosen", Boolean(menu.value));
  const shown = runs.filter((run) => !run.row.hidden);
  byId("count").textContent = `${figure(shown.length)} of ${figure(runs.length)}`;
  byId("clear").hidden = !tests.length;
  return shown;
}

// `order` is a column's key, with "-" in front to descend, or "" for the order of the ranking.
// Each kind of work is sorted alone, and a run that failed its audit stays below the valid ones.
function sortTable(order) {
  const sorted = headings.find((heading) => heading.dataset.key === order.replace(/^-/, ""));
  const direction = order.startsWith("-") ? -1 : 1;
  for (const heading of headings) heading.removeAttribute("aria-sort");
  sorted?.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const valueOf = (row) => row.cells[sorted.cellIndex].dataset.value ?? row.cells[sorted.cellIndex].textContent;
  const isInvalid = (row) => row.classList.contains("invalid");
  const byValue = (a, b) => {
    if (!a || !b) return !a - !b; // blanks come last either way
    return direction * (Number.isNaN(a - b) ? collator.compare(a, b) : a - b);
  };
  const rows = runs.map((run) => run.row);
  if (sorted) rows.sort((a, b) => isInvalid(a) - isInvalid(b) || byValue(valueOf(a), valueOf(b)));
  for (const row of rows) row.parentNode.append(row);
}

// Choosing a heading again reverses its order, and a third time brings the ranking back.
function nextOrder(heading, order) {
  const key = heading.dataset.key;
  const cycle = heading.classList.contains("number") ? [`-${key}`, key, ""] : [key, `-${key}`, ""];
  return cycle[cycle.indexOf(order) + 1];
}
