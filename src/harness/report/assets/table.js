// Filtering and sorting the table of runs.
const table = byId("runs");
const headings = [...table.tHead.rows[0].cells];
const menus = [...byId("filters").querySelectorAll("select")];
const collator = new Intl.Collator("en", { numeric: true });
const TEXT_FIELDS = menus.map((menu) => menu.name);

// The text filter takes a column by its heading, with "_" for a space, or a setting by its key.
const filterName = (title) => title.toLowerCase().replaceAll(" ", "_");
const columnTitles = distinct(runs.flatMap((run) => Object.keys(run.fields)));
const settingKeys = distinct(runs.flatMap((run) => Object.keys(run.settings)));

// Return the columns, or else the settings, that a name means. "workers" is enough for "backend.workers".
function titlesFor(name) {
  if (name === "limit" && !columnTitles.includes("data.limit")) return ["bottleneck"]; // as in a run's summary
  const isWhole = (title) => filterName(title) === name;
  const isEnd = (title) => filterName(title).endsWith(`.${name}`);
  const matches = [columnTitles, settingKeys].flatMap((titles) => [titles.filter(isWhole), titles.filter(isEnd)]);
  return matches.find((titles) => titles.length) ?? [];
}

table.querySelectorAll("tr.run").forEach((row, index) => {
  const run = runs[index];
  const title = works.length > 1 ? works[run.work]?.title : "";
  run.row = row;
  run.searchable = [run.label, run.name, title, ...TEXT_FIELDS.map((field) => run.fields[field])].join("\n").toLowerCase();
});

// Return the test for one word of the text filter. It has a `hint` if the word names no column.
function wordTest(word) {
  const [, name, wanted] = word.match(/^\+?([^=]+)=(.*)$/) ?? [];
  const titles = name ? titlesFor(name) : [];
  if (!titles.length) {
    const test = (run) => run.searchable.includes(word);
    if (name && !runs.some(test)) test.hint = `No column is called "${name}". Use one of: ${columnTitles.map(filterName).join(", ")}.`;
    return test;
  }
  const valuesOf = (run) => titles.flatMap((title) => (run.fields[title] ?? run.settings[title])?.toLowerCase() ?? []);
  // "workers=1" must not find 16 workers, but "backend=dali" may find both DALI backends.
  const isWhole = /^[\d.,]+$/.test(wanted) || runs.some((run) => valuesOf(run).includes(wanted));
  return (run) => valuesOf(run).some((value) => (isWhole ? value === wanted : value.includes(wanted)));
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
  byId("hint").textContent = tests.find((test) => test.hint)?.hint ?? "";
  byId("hint").hidden = !byId("hint").textContent;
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
