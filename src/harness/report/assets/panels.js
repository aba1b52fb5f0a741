// The panel over the page: one run's details, or two runs side by side.
const panel = byId("panel");
// Two figures are marked lightly from the first of these factors on, and strongly from the second.
const SLIGHT = 1.05;
const LARGE = 1.25;
const UNDIVIDED = ["PSNR", "ratio to the best"]; // their quotient would say nothing
const times = (ratio) => `${ratio >= 2 && ratio < 100 ? ratio.toFixed(1) : ratio >= 0.1 && ratio < 2 ? ratio.toFixed(2) : figure(ratio)}×`;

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

// Say how the rates of two ranked runs of one work compare. Only the best's lead has an interval.
function pairRatio(pair) {
  const [faster, slower] = [...pair].sort((a, b) => a.place - b.place);
  const interval = faster.place === 1 && slower.bestsLead;
  return [
    html("p", { id: "pair-ratio" }, `${faster.label} has ${times(faster.ratio / slower.ratio)} the rate of ${slower.label}`),
    html("p", { class: "note" }, interval ? `The 95% interval is ${interval}×.` : "This ratio has no interval, so a small difference may be noise."),
  ];
}

function sideBySide(pair) {
  const areRivals = pair.every((run) => run.place) && pair[0].work === pair[1].work;
  const rowsOf = (part) =>
    distinct(pair.flatMap((run) => Object.keys(run[part]))).map((key) => {
      const values = pair.map((run) => (Object.hasOwn(run[part], key) ? run[part][key] : "–"));
      const differs = values[0] !== values[1];
      const [first, second] = pair.map((run) => (part === "figures" ? run.amounts[key] : undefined));
      const quotient = first > 0 && second > 0 ? second / first : null;
      const factor = quotient ? Math.max(quotient, 1 / quotient) : Infinity;
      const shown = (value) => (differs && factor >= SLIGHT ? html("mark", { class: factor < LARGE ? "slight" : "" }, value) : value);
      const isDivided = quotient && !UNDIVIDED.includes(key) && (areRivals || key !== "rate");
      return html(
        "tr",
        { class: differs ? "differs" : "equal" },
        html("th", { scope: "row" }, key),
        values.map((value) => html("td", {}, shown(value))),
        html("td", { class: "change" }, isDivided && times(quotient)),
      );
    });
  const section = (title, rows) =>
    rows.length && html("tbody", {}, html("tr", { class: "section" }, html("th", { colspan: 4 }, title)), rows);
  const column = (run) => html("th", { scope: "col" }, run.label, html("small", {}, `run ${run.name}`));
  const head = () => html("tr", {}, html("td", {}), pair.map(column), html("th", { scope: "col", class: "change" }, "right ÷ left"));
  const tableOf = (...sections) => html("table", { class: "pair" }, html("thead", {}, head()), sections);
  const [settings, machine] = [rowsOf("settings"), rowsOf("machine")];
  const only = (kind, rows) => rows.filter((row) => row.className === kind);
  const areOtherWork = pair.every((run) => run.work !== null) && pair[0].work !== pair[1].work;
  return [
    pair.filter((run) => run.fields.audit === "fail").map((run) => html("p", { class: "error" }, `${run.label} failed its audit, so its rate is not valid.`)),
    areOtherWork && html("p", { class: "caution" }, "These runs did different work, so their rates can't be compared."),
    areRivals && pairRatio(pair),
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
