// Sorting and filtering the table of runs.
const table = document.getElementById("runs");
const headings = [...table.tHead.rows[0].cells];
const rows = [...table.tBodies[0].rows];
const filter = document.getElementById("filter");
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const first = heading.classList.contains("number") && heading.dataset.key !== "place" ? -1 : 1;
  const current = { ascending: 1, descending: -1 }[heading.getAttribute("aria-sort")];
  const direction = current ? -current : first;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const value = (row) => row.cells[heading.cellIndex].dataset.value;
  const sorted = [...rows].sort((one, other) => {
    const [a, b] = [value(one), value(other)];
    if (!a || !b) return !a - !b; // blanks come last either way
    return direction * (Number.isNaN(a - b) ? collator.compare(a, b) : a - b);
  });
  table.tBodies[0].append(...sorted);
}

// "key=value" must match a column exactly. Any other word may stand anywhere in the row.
function matches(row, word) {
  const column = headings.findIndex((h) => word.startsWith(`${h.dataset.key.toLowerCase()}=`));
  const cells = [...row.cells].map((cell) => cell.textContent.trim().toLowerCase());
  if (column < 0) return cells.some((text) => text.includes(word));
  return cells[column] === word.slice(word.indexOf("=") + 1);
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.hidden = !words.every((word) => matches(row, word));
    document.getElementById(row.dataset.details).hidden = row.hidden;
  }
  const shown = rows.filter((row) => !row.hidden);
  document.getElementById("count").textContent = `${shown.length} of ${rows.length}`;
  drawCharts(new Set(shown.map((row) => row.dataset.name)));
}

function showDetails(row) {
  const details = document.getElementById(row.dataset.details);
  details.open = true;
  details.scrollIntoView({ block: "center" });
}

headings.forEach((heading) => heading.addEventListener("click", () => sortBy(heading)));
rows.forEach((row) => row.addEventListener("click", () => showDetails(row)));
filter.addEventListener("input", applyFilter);
document.getElementById("work")?.addEventListener("change", applyFilter);
applyFilter();
