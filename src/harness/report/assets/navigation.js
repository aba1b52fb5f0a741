// What the page shows is kept after the "#" of its address, so that links, Back and reloading work.
// The keys are `filter`, each menu's name, `sort`, `work`, and `run` for each run in the panel.
const SETTLE_MS = 150;
const scroller = byId("scroller");
const controls = [byId("filter"), ...menus];
let view = new URLSearchParams();
let shownRuns = null;
let picked = null; // the first of two runs to compare
let chartsWidth = 0;

const addressOf = (someView) => `${location.href.split("#")[0]}#${someView}`;

function debounced(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, SETTLE_MS);
  };
}

function redrawCharts() {
  chartsWidth = byId("charts").clientWidth;
  drawCharts(shownRuns, view.get("work") - 1);
}

// Bring the page in line with a view. What has not changed is left alone, and keeps the focus.
function show(next) {
  const [previous, isFirst] = [view, shownRuns === null];
  const changed = (key) => (previous.get(key) ?? "") !== (next.get(key) ?? "");
  view = next;
  for (const control of controls.filter((control) => isFirst || changed(control.name))) {
    const value = view.get(control.name) ?? "";
    if (control.value !== value) control.value = value;
    if (value) control.closest("details")?.setAttribute("open", "");
  }
  const isRefiltered = isFirst || controls.some((control) => changed(control.name));
  if (changed("sort")) sortTable(view.get("sort") ?? "");
  if (isRefiltered) shownRuns = filterTable();
  if (isRefiltered || changed("work")) redrawCharts();
  showPanel(view.getAll("run").map((name) => runsByName.get(name)).filter(Boolean).slice(0, 2));
}

// Write the view and the scroll positions into the current entry of the history.
function remember() {
  const place = { page: scrollY, top: scroller.scrollTop, left: scroller.scrollLeft };
  history.replaceState({ ...history.state, place }, "", addressOf(view));
}

function showAddress() {
  show(new URLSearchParams(location.hash.slice(1)));
  const place = history.state?.place;
  if (!place) return;
  scrollTo(0, place.page);
  scroller.scrollTo(place.left, place.top);
}

function change(values) {
  const next = new URLSearchParams(view);
  for (const [key, value] of Object.entries(values)) value ? next.set(key, value) : next.delete(key);
  show(next);
  remember();
}

// The panel gets its own entry in the history, so that Back closes it.
function openPanel(names) {
  remember();
  const next = new URLSearchParams(view);
  next.delete("run");
  for (const name of names) next.append("run", name);
  history.pushState({ ...history.state, openedHere: true }, "", addressOf(next));
  show(next);
}

function closePanel() {
  if (history.state?.openedHere) history.back();
  else change({ run: "" });
}

function pick(run) {
  const first = picked;
  picked = first ? null : run;
  (first ?? run).row.querySelector(".pick").setAttribute("aria-pressed", !first);
  byId("picked").textContent = picked ? `Choose Compare on another run to see it beside ${run.label}.` : "";
  if (first && first !== run) openPanel([first.name, run.name]);
}

document.addEventListener("click", (event) => {
  const target = event.target;
  const [link, heading] = [target.closest("a[data-run]"), target.closest("th[data-key]")];
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    openPanel([link.dataset.run]);
  } else if (heading) change({ sort: nextOrder(heading, view.get("sort")) });
  else if (target.matches(".pick")) pick(runs.find((run) => run.row.contains(target)));
  else if (target.matches("#close")) closePanel();
  else if (target.matches("#to-charts")) {
    byId("charts-heading").focus();
    byId("charts-heading").scrollIntoView();
  } else if (target.matches("#clear")) {
    change(Object.fromEntries(controls.map((control) => [control.name, ""])));
    byId("filter").focus();
  }
});
for (const control of [...controls, byId("work")]) {
  control.addEventListener("input", () => change({ [control.name]: control.value }));
}
// A browser leaves a focused heading where it is if any of it is in the scroller, even under a fixed column.
table.tHead.addEventListener("focusin", ({ target }) => {
  if (target.matches(":focus-visible")) target.scrollIntoView({ block: "nearest", inline: "nearest" });
});
// Escape closes the panel without the script's help, so the address has to follow.
panel.addEventListener("close", () => !panel.open && view.has("run") && closePanel());
addEventListener("popstate", showAddress);
addEventListener("scroll", debounced(remember), { capture: true, passive: true });
addEventListener("resize", debounced(() => byId("charts").clientWidth !== chartsWidth && redrawCharts()));
drawLead();
showAddress();
