// The charts of one kind of work. Each takes its ranked runs, fastest first, and returns
// { title, note, draw(width) }, or null if these runs have nothing to show in it.
const MOST_BARS = 20;
const MOST_LEAD_BARS = 6;
const MOST_LINES = 6;
const MOST_LABELS = 40;
const DAY_MS = 86_400_000;
// Green comes late, because it also stands for a verdict.
const SERIES_COLOURS = [1, 2, 4, 6, 5, 7, 3, 8].map((number) => `var(--series-${number})`);
const STAGE_COLOURS = ["#d9b56c", "#566a94", "#8fa1c4", "#c5cede", "#9a7b4f", "#b49ac6"];

// A watched job is charted even if it has no rival or has crashed.
const isWatched = (run) => typeof run.waitShare === "number";
const chartable = runs.filter((run) => run.place || isWatched(run));
const stages = distinct(["read", "decode", "transform", "collate", ...chartable.flatMap((run) => Object.keys(run.stages))]);
// A series is a backend, a layout, or both. It keeps its colour whatever the filter.
const seriesOfWork = works.map((_, work) => distinct(chartable.filter((run) => run.work === work).map((run) => run.series)));
const colourOf = (run) => SERIES_COLOURS[seriesOfWork[run.work].indexOf(run.series) % SERIES_COLOURS.length];
const stageColour = (stage) => STAGE_COLOURS[stages.indexOf(stage) % STAGE_COLOURS.length];

const fastest = (most, all, noun) => (all.length > most ? ` The fastest ${most} of ${figure(all.length)} ${noun}.` : "");
const rateTip = (run) => `${run.label}: ${run.figures.rate}`;
const ratePoint = (run, x) => ({ x, y: run.rate.mean, low: run.rate.low, high: run.rate.high, tip: rateTip(run) });

// Leave room for the intervals, but not so much that one wide interval flattens the rest.
function rateAxis(points, unit) {
  const top = Math.max(...points.map((point) => point.y));
  return axisUpTo(Math.min(Math.max(...points.map((point) => point.high ?? point.y)), 1.5 * top), unit);
}

function rateChart(all, unit, most = MOST_BARS) {
  if (!all.length) return null;
  const row = (run) => ({
    run,
    parts: [{ value: run.rate.mean, colour: colourOf(run), name: rateTip(run) }],
    whisker: run.rate.high && [run.rate.low, run.rate.high],
    text: [`${run.rateText} `, badge(run)],
  });
  return {
    title: `Rate, in ${unit}`,
    note: `Whiskers are 95% intervals. Verdicts use the ratio's, which may be narrower.${fastest(most, all, "runs")}`,
    wide: true,
    draw: () => barRows(all.slice(0, most).map(row)),
  };
}

function lossChart(all, most = MOST_BARS) {
  const jobs = all.filter(isWatched).sort((a, b) => b.waitShare - a.waitShare);
  if (!jobs.length) return null;
  const row = (run) => ({
    run,
    parts: [
      { value: run.waitShare, colour: "var(--series-2)", name: "waiting" },
      { value: 1 - run.waitShare, colour: "var(--line)", name: "the rest of the loop" },
    ],
    text: [`${run.fields.waiting} `, run.verdict !== "watched" && badge(run)],
  });
  return {
    title: "Time lost waiting for data",
    note: `The share of each job's loop that a perfect loader would save.${jobs.length > most ? ` The worst ${most} of ${figure(jobs.length)} jobs.` : ""}`,
    wide: true,
    draw: () => barRows(jobs.slice(0, most).map(row)),
  };
}

function stageChart(all) {
  const timed = all.filter((run) => Object.keys(run.stages).length);
  if (!timed.length) return null;
  const shown = timed.slice(0, MOST_BARS);
  const stagesOf = (run) => stages.filter((stage) => stage in run.stages);
  const row = (run) => {
    const part = (stage) => ({ value: run.stages[stage], colour: stageColour(stage), name: `${stage}: ${figure(run.stages[stage])} ms` });
    const total = Object.values(run.stages).reduce((sum, ms) => sum + ms);
    return { run, parts: stagesOf(run).map(part), text: `${figure(total)} ms` };
  };
  const legend = distinct(shown.flatMap(stagesOf)).map((stage) => swatch(stageColour(stage), stage));
  return {
    title: "Stage times",
    note: `The time that one sample takes in each stage, before any of it is shared among workers.${fastest(MOST_BARS, timed, "runs")}`,
    wide: true,
    draw: () => [html("p", { class: "legend" }, legend), barRows(shown.map(row))],
  };
}

// Group runs into lines along an axis, and keep the lines that have several places on it.
function linesAlong(all, axis, position) {
  const members = new Map();
  for (const run of all.filter((run) => Number.isFinite(position(run)))) {
    if (!members.has(run.lines[axis])) members.set(run.lines[axis], []);
    members.get(run.lines[axis]).push(run);
  }
  const line = ([name, ofLine]) => ({
    name: name || ofLine[0].series,
    colour: colourOf(ofLine[0]),
    points: ofLine.map((run) => ratePoint(run, position(run))).sort((a, b) => a.x - b.x),
  });
  return [...members].map(line).filter(({ points }) => points[0].x < points.at(-1).x);
}

function historyChart(all, unit) {
  const lines = linesAlong(all, "started", (run) => Date.parse(run.started));
  if (!lines.length) return null;
  const shown = lines.slice(0, MOST_LINES);
  const points = shown.flatMap((line) => line.points);
  const ticks = distinct(points.map((point) => point.x)).sort((a, b) => a - b);
  const span = ticks.at(-1) - ticks[0];
  // The part of "2026-12-25T06:19:48" that tells these runs apart.
  const [from, to] = span > 2 * DAY_MS ? [0, 10] : span > DAY_MS / 24 ? [5, 16] : [11, 19];
  const format = (time) => new Date(time).toISOString().slice(from, to).replace("T", " ");
  const xAxis = { title: "start of the run (UTC)", low: ticks[0] - span / 20, high: ticks.at(-1) + span / 20, ticks, format };
  return {
    title: "Rate over time",
    note: `Repeated runs of one setting, with 95% intervals.${fastest(MOST_LINES, lines, "settings")}`,
    wide: true,
    draw: (width) => linePlot(width, xAxis, rateAxis(points, unit), shown),
  };
}

function scalingChart(all, unit, key) {
  const lines = linesAlong(all, key, (run) => run[key]);
  if (!lines.length) return null;
  const points = lines.slice(0, MOST_LINES).flatMap((line) => line.points);
  const ticks = distinct(points.map((point) => point.x)).sort((a, b) => a - b);
  const [xAxis, yAxis] = [{ ...axisUpTo(ticks.at(-1), key), ticks }, rateAxis(points, unit)];
  const withIdeal = (line) => {
    const start = line.points.find((point) => point.x > 0); // nothing grows in proportion to 0
    const slope = start.y / start.x;
    const end = Math.min(line.points.at(-1).x, yAxis.high / slope);
    return { ...line, ideal: [start, { x: end, y: end * slope }] };
  };
  return {
    title: `Scaling with ${key}`,
    note: `Faint lines grow in proportion to the ${key}.${fastest(MOST_LINES, lines, "lines")}`,
    draw: (width) => linePlot(width, xAxis, yAxis, lines.slice(0, MOST_LINES).map(withIdeal)),
  };
}

function costChart(all, unit, metric, what, axisTitle) {
  const dot = (run, index) => ({
    ...ratePoint(run, run.metrics[metric]),
    colour: colourOf(run),
    labels: index < MOST_LABELS ? [run.label.replace(/(^| )(?:backend[=.]|data\.layout=)/g, "$1"), `#${run.place}`] : [],
  });
  const dots = all.filter((run) => run.metrics[metric] !== null).map(dot);
  if (distinct(dots.map((each) => each.x)).length < 2) return null;
  const most = (axis) => 1.08 * Math.max(...dots.map((each) => each[axis]));
  return {
    title: `Rate against ${what}`,
    note: "Up and to the left is better. A crowded dot shows its place in the ranking.",
    draw: (width) => dotPlot(width, axisUpTo(most("x"), axisTitle), axisUpTo(most("y"), unit), dots),
  };
}

function waitChart(all) {
  const timed = all.filter((run) => run.metrics.wait_p50_ms !== null && run.metrics.wait_p99_ms > 0);
  if (!timed.length) return null;
  const row = (run) => {
    const { wait_p50_ms: median, wait_p99_ms: p99 } = run.metrics;
    const colour = colourOf(run);
    const parts = [{ value: median, colour, name: "median" }, { value: p99 - median, colour: `color-mix(in srgb, ${colour} 30%, transparent)`, name: "p99" }];
    return { run, parts, text: `${figure(median)} / ${figure(p99)} ms` };
  };
  return {
    title: "Wait for a batch",
    note: `The median is solid and the 99th percentile faint. A wide gap means stalls.${fastest(MOST_BARS, timed, "runs")}`,
    wide: true,
    draw: () => barRows(timed.slice(0, MOST_BARS).map(row)),
  };
}

function timelineChart(all, key, title, unit) {
  const timed = all.filter((run) => run.timeline?.[key].length > 1);
  if (!timed.length) return null;
  const lines = timed.slice(0, MOST_LINES).map((run) => ({
    name: run.label,
    colour: colourOf(run),
    points: run.timeline[key].map((y, index) => ({ x: run.timeline.seconds[index] ?? 0, y })),
  }));
  const most = (axis) => Math.max(...lines.flatMap((line) => line.points.map((point) => point[axis])));
  return {
    title,
    note: `The timed window of the first repeat.${fastest(MOST_LINES, timed, "runs")}`,
    draw: (width) => linePlot(width, axisUpTo(most("x"), "seconds"), axisUpTo(most("y"), unit), lines),
  };
}

// The page opens with the first work's rates, or with the time that its watched jobs lost.
const leadRuns = chartable.filter((run) => run.work === 0);
const isLeadRanked = leadRuns.some((run) => run.place);

function chartsOf(shown, unit) {
  const all = shown.filter((run) => run.place);
  const isInLead = shown.length <= MOST_LEAD_BARS && shown.length === leadRuns.length && shown[0].work === 0;
  return [
    !(isInLead && isLeadRanked) && rateChart(all, unit),
    !(isInLead && !isLeadRanked) && lossChart(shown),
    stageChart(shown),
    historyChart(all, unit),
    scalingChart(all, unit, "workers"),
    scalingChart(all, unit, "ranks"),
    costChart(all, unit, "size_mb", "size", "MB of data"),
    costChart(all, unit, "cpu_ms_per_sample", "CPU", "ms of CPU a sample"),
    costChart(all, unit, "peak_pss_mb", "memory", "peak MB"),
    timelineChart(all, "samples_per_s", "Rate during a run", unit),
    timelineChart(all, "wait_ms", "Wait during a run", "ms a batch"),
    waitChart(shown),
  ].filter(Boolean);
}

const card = (chart, ...content) =>
  html(
    "figure",
    { class: chart.wide ? "wide" : "" },
    html("figcaption", {}, html("h3", {}, chart.title), html("p", { class: "note" }, chart.note)),
    content,
  );

function drawLead() {
  const chart = isLeadRanked
    ? rateChart(leadRuns.filter((run) => run.place), works[0].unit, MOST_LEAD_BARS)
    : lossChart(leadRuns, MOST_LEAD_BARS);
  if (chart) byId("lead").append(card(chart, chart.draw()));
}

// Chart the wanted work, or else the first that has something to chart among the runs shown.
function drawCharts(shownRuns, wantedWork) {
  const candidates = shownRuns.filter((run) => run.place || isWatched(run));
  const choices = distinct(candidates.map((run) => run.work));
  const work = choices.includes(wantedWork) ? wantedWork : choices[0];
  const option = (index) => new Option(`Work ${index + 1}: ${works[index].title}`, index + 1, false, index === work);
  byId("work").replaceChildren(...choices.map(option));
  byId("work").hidden = works.length < 2 || !choices.length;

  const charted = candidates.filter((run) => run.work === work);
  const series = new Map(charted.map((run) => [run.series, colourOf(run)]));
  byId("legend").replaceChildren(...(series.size > 1 ? [...series] : []).map(([name, colour]) => swatch(colour, name)));
  if (!charted.length) {
    byId("charts").replaceChildren(html("p", { class: "note" }, "Only ranked runs and watched jobs are charted, and none passes the filter."));
    return;
  }

  const charts = chartsOf(charted, works[work].unit);
  const areas = charts.map(() => html("div", {}));
  // Measuring the empty cards lays the page out, which would scroll it if it had become shorter.
  byId("charts").style.minHeight = `${byId("charts").offsetHeight}px`;
  byId("charts").replaceChildren(...charts.map((chart, index) => card(chart, areas[index])));
  const widths = areas.map((area) => area.clientWidth);
  charts.forEach((chart, index) => fill(areas[index], {}, [chart.draw(widths[index])]));
  byId("charts").style.minHeight = "";
}
