// The charts of one kind of work, for the runs that pass the filter. Runs come fastest first.
const works = JSON.parse(document.getElementById("chart-data").textContent);
const MOST_BARS = 20;
const MOST_LINES = 6;
const BEST = "#1f8a54";
const OTHER = "#7f93b2";
const LINES = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

// Plotly reads tags in its labels.
const text = (label) => label.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const short = (label) => text(label.length > 80 ? `${label.slice(0, 38)}…${label.slice(-40)}` : label);
const rate = (run) => run.metrics.samples_per_s;
const colours = (runs) => runs.map((run) => (run.best ? BEST : OTHER));
const axis = (title, more) => ({ title: { text: text(title) }, rangemode: "tozero", automargin: true, ...more });
const fastest = (shown, all, noun) => (shown < all ? `The fastest ${shown} of ${all} ${noun}. ` : "");

function errorBars(runs) {
  return {
    array: runs.map((run) => (rate(run).high ?? rate(run).mean) - rate(run).mean),
    arrayminus: runs.map((run) => rate(run).mean - (rate(run).low ?? rate(run).mean)),
    thickness: 1.2,
    color: "#1c2330",
    visible: runs.some((run) => rate(run).low !== null),
  };
}

function byRun(runs, xaxis) {
  const yaxis = {
    tickvals: runs.map((_, row) => row),
    ticktext: runs.map((run) => short(run.label)),
    range: [runs.length - 0.4, -0.6],
    zeroline: false,
    showgrid: false,
    automargin: true,
    ticklabelstandoff: 8,
  };
  return { height: 90 + 24 * runs.length, xaxis, yaxis };
}

function throughput(all, unit) {
  const runs = all.slice(0, MOST_BARS);
  const bars = {
    type: "bar",
    orientation: "h",
    x: runs.map((run) => rate(run).mean),
    error_x: errorBars(runs),
    marker: { color: colours(runs) },
    hovertemplate: "%{x:,.1f}<extra></extra>",
  };
  return {
    title: "Throughput",
    note: `${fastest(runs.length, all.length, "runs")}Whiskers are 95% intervals. Green is the best, or tied with it.`,
    wide: true,
    traces: [bars],
    layout: byRun(runs, axis(unit)),
  };
}

function scaling(all, unit, key) {
  const series = new Map();
  for (const run of all.filter((run) => run[key] > 0)) {
    series.set(run.series[key], [...(series.get(run.series[key]) ?? []), run]);
  }
  const lines = [...series].filter(([, runs]) => new Set(runs.map((run) => run[key])).size > 1);
  if (!lines.length) return null;
  const shown = lines.slice(0, MOST_LINES);
  const traces = shown.flatMap(([name, runs], number) => {
    runs.sort((a, b) => a[key] - b[key]);
    const x = runs.map((run) => run[key]);
    const color = LINES[number];
    const ideal = x.map((count) => (rate(runs[0]).mean * count) / x[0]);
    return [
      { x, y: runs.map((run) => rate(run).mean), error_y: { ...errorBars(runs), color }, name: short(name || "measured"), mode: "lines+markers", line: { color } },
      { x, y: ideal, mode: "lines", line: { color, dash: "dot", width: 1 }, showlegend: false, hoverinfo: "skip" },
    ];
  });
  const measured = shown.flatMap(([, runs]) => runs);
  const top = Math.max(...measured.map((run) => rate(run).high ?? rate(run).mean));
  const ideal = Math.max(...traces.flatMap((trace) => trace.y));
  return {
    title: `Scaling with ${key}`,
    note: `${fastest(shown.length, lines.length, "lines")}Dotted: the ideal, in proportion to the fewest ${key}.`,
    traces,
    legend: shown.length,
    layout: {
      xaxis: axis(key, { tickvals: [...new Set(measured.map((run) => run[key]))] }),
      yaxis: axis(unit, { range: [0, 1.05 * Math.max(top, Math.min(ideal, 1.6 * top))] }),
    },
  };
}

function cost(all, unit, metric, what, title) {
  const runs = all.filter((run) => run.metrics[metric] !== null).reverse(); // the best on top
  const points = {
    x: runs.map((run) => run.metrics[metric]),
    y: runs.map((run) => rate(run).mean),
    text: runs.map((run) => short(run.label)),
    mode: "markers",
    marker: { color: colours(runs), size: runs.length > 60 ? 6 : 10, opacity: 0.85 },
    hovertemplate: "%{text}<br>%{x:,.1f}, %{y:,.1f}<extra></extra>",
  };
  const room = (values) => ({ range: [0, 1.1 * Math.max(...values)] });
  const layout = { xaxis: axis(title, room(points.x)), yaxis: axis(unit, room(points.y)) };
  const note = "Up and to the left is better. Point at a dot for its run.";
  return runs.length ? { title: `Throughput against ${what}`, note, traces: [points], layout } : null;
}

function waits(all) {
  const runs = all.slice(0, MOST_BARS);
  const dots = (metric, name, symbol, color) => ({
    x: runs.map((run) => run.metrics[metric]),
    y: runs.map((_, row) => row),
    name,
    mode: "markers",
    marker: { symbol, color, size: 9 },
    hovertemplate: "%{x:,.2f} ms",
  });
  const layout = byRun(runs, axis("ms"));
  layout.yaxis.showgrid = true;
  return {
    title: "Wait for a batch",
    note: `${fastest(runs.length, all.length, "runs")}A p99 far from the median means stalls.`,
    wide: true,
    legend: 2,
    traces: [dots("wait_p50_ms", "median", "circle", LINES[0]), dots("wait_p99_ms", "p99", "diamond", LINES[1])],
    layout,
  };
}

function overTime(all, key, title, unit) {
  const runs = all.filter((run) => run.timeline).slice(0, MOST_LINES);
  const traces = runs.map((run, number) => ({
    x: run.timeline.seconds,
    y: run.timeline[key],
    name: short(run.label),
    mode: "lines+markers",
    marker: { size: 4 },
    line: { color: LINES[number], width: 1.5 },
  }));
  const layout = { xaxis: axis("seconds into the window"), yaxis: axis(unit) };
  const note = `${fastest(runs.length, all.length, "runs")}The first repeat.`;
  return runs.length ? { title, note, traces, legend: runs.length, layout } : null;
}

function drawCharts(names) {
  const area = document.getElementById("charts");
  if (!area) return;
  const work = works[document.getElementById("work").selectedIndex];
  const [runs, unit] = [work.runs.filter((run) => names.has(run.name)), work.unit];
  area.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  area.replaceChildren(runs.length ? "" : "No ranked run of this work passes the filter.");
  if (!runs.length) return;

  const scalings = [scaling(runs, unit, "workers"), scaling(runs, unit, "ranks")].filter(Boolean);
  const charts = [
    throughput(runs, unit),
    ...scalings.map((chart) => ({ ...chart, wide: scalings.length === 1 })),
    cost(runs, unit, "cpu_ms_per_sample", "CPU", "ms of CPU a sample"),
    cost(runs, unit, "peak_pss_mb", "memory", "peak MB"),
    waits(runs),
    overTime(runs, "samples_per_s", "Throughput over time", unit),
    overTime(runs, "wait_ms", "Wait over time", "ms a batch"),
  ].filter(Boolean);
  const add = (parent, tag, more) => parent.appendChild(Object.assign(document.createElement(tag), more));
  for (const chart of charts) {
    const figure = add(area, "figure", { className: chart.wide ? "wide" : "" });
    add(figure, "h3", { textContent: chart.title });
    add(figure, "figcaption", { textContent: chart.note });
    const layout = {
      height: 280 + 19 * (chart.legend ?? 0),
      margin: { t: 10, r: 14, b: 46, l: 56 },
      font: { family: "system-ui, sans-serif", size: 12, color: "#1c2330" },
      showlegend: Boolean(chart.legend),
      legend: chart.wide ? {} : { x: 0, y: 1.02, yanchor: "bottom", font: { size: 11 }, maxheight: 1 },
      ...chart.layout,
    };
    Plotly.newPlot(add(figure, "div", { className: "plot" }), chart.traces, layout, { displayModeBar: false, responsive: true });
  }
}
