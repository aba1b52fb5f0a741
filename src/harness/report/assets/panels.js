// The panel over the page: one run's details, or two runs side by side.
const panel = byId("panel");

const commandOf = (run) =>
  html(
    "div",
    { class: "command" },
    html("code", {}, run.command),
    html("button", { class: "copy", "aria-live": "polite" }, "Copy"),
  );

// A table of causes, lines or transforms. A column that is empty in every row is left out.
function detailTable({ title, headings, rows }) {
  const filled = (cells) => cells.filter((_, column) => rows.some((row) => row[column]));
  const columns = filled(headings);
  const cell = (text, column) => html("td", { "data-column": columns[column] }, text);
  return html(
    "table",
    { class: "detail" },
    html("caption", {}, title),
    html("thead", {}, html("tr", {}, columns.map((heading) => html("th", { scope: "col", "data-column": heading }, heading)))),
    html("tbody", {}, rows.map((row) => html("tr", {}, filled(row).map(cell)))),
  );
}

function runDetails(run) {
  const entry = ([label, text]) => [
    html("dt", {}, label),
    html("dd", { class: label === "Error" || text.startsWith("FAIL") ? "error" : "" }, text),
  ];
  const entries = [
    ...(run.error ? [["Error", run.error]] : []),
    ...(run.place > 1 ? [["Ratio", `${run.figures["ratio to the best"]} of the best's rate`]] : []),
    ...run.summary,
    ...run.warnings.map((warning, index) => [index ? "" : "Warnings", warning]),
  ];
  const further = [...run.further, ["Started", `${run.started} on ${run.machine.host ?? "an unknown host"}`]];
  return [
    html("p", { class: "note" }, badge(run), ` run ${run.name}`),
    commandOf(run),
    html("dl", {}, entries.map(entry)),
    run.tables.map(detailTable),
    html("dl", {}, further.map(entry)),
    html("details", {}, html("summary", {}, "All settings"), html("dl", { class: "settings" }, Object.entries(run.settings).map(entry))),
  ];
}

function sideBySide(pair) {
  const rowsOf = (part) =>
    distinct(pair.flatMap((run) => Object.keys(run[part]))).map((key) => {
      const values = pair.map((run) => (Object.hasOwn(run[part], key) ? run[part][key] : "–"));
      const differs = values[0] !== values[1];
      const cells = values.map((value) => html("td", {}, differs ? html("mark", {}, value) : value));
      return html("tr", { class: differs ? "differs" : "equal" }, html("th", { scope: "row" }, key), cells);
    });
  const section = (title, rows) =>
    rows.length && html("tbody", {}, html("tr", { class: "section" }, html("th", { colspan: 3 }, title)), rows);
  const column = (run) => html("th", { scope: "col" }, run.label, html("small", {}, `run ${run.name}`));
  const tableOf = (...sections) =>
    html("table", { class: "pair" }, html("thead", {}, html("tr", {}, html("td", {}), pair.map(column))), sections);
  const [settings, machine] = [rowsOf("settings"), rowsOf("machine")];
  const only = (kind, rows) => rows.filter((row) => row.className === kind);
  const areOtherWork = pair.every((run) => run.work !== null) && pair[0].work !== pair[1].work;
  return [
    pair.filter((run) => run.fields.audit === "fail").map((run) => html("p", { class: "error" }, `${run.label} failed its audit, so its rate is not valid.`)),
    areOtherWork && html("p", { class: "caution" }, "These runs did different work, so their rates can't be compared."),
    tableOf(
      section("Settings that differ", only("differs", settings)),
      section("Machine and versions that differ", only("differs", machine)),
      section("Results", rowsOf("figures")),
    ),
    html("details", {}, html("summary", {}, "What they share"), tableOf(section("Settings", only("equal", settings)), section("Machine and versions", only("equal", machine)))),
    pair.map((run) => [html("p", { class: "note" }, `To repeat run ${run.name}:`), commandOf(run)]),
  ];
}

// Show one run or two, or close the panel if there is none.
function showPanel(shown) {
  if (!shown.length) return panel.close();
  byId("panel-title").textContent = shown.length > 1 ? "Two runs side by side" : shown[0].label;
  byId("panel-body").replaceChildren();
  fill(byId("panel-body"), {}, shown.length > 1 ? sideBySide(shown) : runDetails(shown[0]));
  if (!panel.open) panel.showModal();
  panel.scrollTop = 0;
}

async function copyCommand(button) {
  const code = button.previousElementSibling;
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers withhold that API from pages on plain HTTP and from some previews.
    getSelection().selectAllChildren(code);
    isCopied = document.execCommand("copy");
  }
  button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
