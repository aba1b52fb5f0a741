// Drawing: rows of bars as HTML, and lines and dots as SVG. Nothing here reacts to touch or to the
// wheel, so a swipe over a chart scrolls the page.
const PLOT_HEIGHT = 260;
const MARGIN = { top: 24, right: 18, bottom: 40 };
const CHARACTER_WIDTH = 6.6; // a little over the mean at the plots' font size
const DASHES = ["", "7 4", "2 3", "10 3 2 3", "14 5", "4 7"];

const swatch = (colour, name) => html("span", {}, html("i", { style: `background: ${colour}` }), name);

// Each row is { run, parts: [{ value, colour, name }], whisker: [low, high], text }.
function barRows(rows) {
  const total = (row) => row.parts.reduce((sum, part) => sum + part.value, 0);
  // One very wide interval must not squeeze every bar.
  const longest = Math.max(...rows.map(total));
  const end = Math.min(Math.max(longest, ...rows.map((row) => row.whisker?.[1] ?? 0)), 1.5 * longest);
  const share = (value) => `${(100 * Math.min(value, end)) / end}%`;
  const part = ({ value, colour, name }) =>
    html("i", { style: `width: ${share(value)}; background: ${colour}`, title: name });
  const whisker = ([low, high]) =>
    html("b", {
      class: high > end ? "whisker cut" : "whisker",
      style: `left: ${share(Math.max(low, 0))}; right: calc(100% - ${share(high)})`,
    });
  const line = (row) =>
    html(
      "li",
      {},
      html("span", { class: "label" }, row.run.place && html("span", { class: "place" }, `${row.run.place}`), row.run.label),
      html("span", { class: "track" }, row.parts.map(part), row.whisker && whisker(row.whisker)),
      html("span", { class: "value" }, row.text),
    );
  return html("ol", { class: "bars" }, rows.map(line));
}

// An axis is { title, low, high, ticks, format }. This one starts at 0 and has round ticks.
function axisUpTo(most, title) {
  const rough = (most || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const high = 1.06 * (most || 1);
  const ticks = Array.from({ length: Math.floor(high / step) + 1 }, (_, index) => index * step);
  return { title, low: 0, high, ticks, format: figure };
}

// Return a plot with its axes, and the functions that turn values into positions on it.
function emptyPlot(width, xAxis, yAxis) {
  const left = 14 + CHARACTER_WIDTH * Math.max(...yAxis.ticks.map((tick) => yAxis.format(tick).length));
  const [right, bottom] = [width - MARGIN.right, PLOT_HEIGHT - MARGIN.bottom];
  const x = (value) => left + ((right - left) * (value - xAxis.low)) / (xAxis.high - xAxis.low);
  const y = (value) => bottom - (bottom - MARGIN.top) * Math.max(0, Math.min(value / yAxis.high, 1));
  const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
  let takenUpTo = -Infinity;
  const xTick = (tick) => {
    const half = (CHARACTER_WIDTH * xAxis.format(tick).length) / 2;
    const middle = Math.max(half, Math.min(x(tick), width - half));
    if (middle - half < takenUpTo + 8) return null;
    takenUpTo = middle + half;
    return [
      svg("path", { class: "grid", d: `M${x(tick)},${bottom}v5` }),
      text(middle, bottom + 17, "middle", xAxis.format(tick)),
    ];
  };
  const yTick = (tick) => [
    svg("path", { class: "grid", d: `M${left},${y(tick)}H${right}` }),
    text(left - 6, y(tick) + 4, "end", yAxis.format(tick)),
  ];
  const description = `${yAxis.title} against ${xAxis.title}`;
  const node = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${PLOT_HEIGHT}`, role: "img", "aria-label": description },
    yAxis.ticks.map(yTick),
    xAxis.ticks.map(xTick),
    text(0, 12, "start", yAxis.title),
    text((left + right) / 2, PLOT_HEIGHT - 4, "middle", xAxis.title),
  );
  return { node, x, y, left, bottom };
}

// Each line is { name, colour, points: [{ x, y, low, high, tip }], ideal: [{ x, y }] }.
function linePlot(width, xAxis, yAxis, lines) {
  const { node, x, y } = emptyPlot(width, xAxis, yAxis);
  const path = (points) => `M${points.map((point) => `${x(point.x)},${y(point.y)}`).join("L")}`;
  const legend = html("p", { class: "legend" });
  lines.forEach((line, index) => {
    // A colour stands for a series, so the lines of one series differ in their dashes.
    const earlier = lines.slice(0, index).filter((other) => other.colour === line.colour).length;
    const stroke = { stroke: line.colour, "stroke-dasharray": DASHES[earlier % DASHES.length] };
    const marks = line.points.map((point) => [
      point.high && svg("path", { stroke: line.colour, d: `M${x(point.x)},${y(point.low)}V${y(point.high)}` }),
      point.tip && svg("circle", { cx: x(point.x), cy: y(point.y), r: 3.5, fill: line.colour }, svg("title", {}, point.tip)),
    ]);
    const ideal = line.ideal && svg("path", { class: "ideal", stroke: line.colour, d: path(line.ideal) });
    fill(node, {}, [ideal, svg("path", { class: "line", ...stroke, d: path(line.points) }), marks]);
    const sample = svg("svg", { width: 30, height: 8 }, svg("path", { class: "line", ...stroke, d: "M0,4H30" }));
    legend.append(html("span", {}, sample, line.name));
  });
  return [node, legend];
}

// Each dot is { x, y, colour, tip, labels }, and takes the first of its labels that has room.
function dotPlot(width, xAxis, yAxis, dots) {
  const { node, x, y, left, bottom } = emptyPlot(width, xAxis, yAxis);
  const taken = dots.map((dot) => ({ x: x(dot.x) - 5, y: y(dot.y) - 5, width: 10, height: 10 }));
  const overlap = (a, b) =>
    a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
  const isFree = (box) =>
    box.x >= left && box.x + box.width <= width && box.y > 12 && box.y + box.height <= bottom &&
    !taken.some((other) => overlap(box, other));
  const placesAround = (dot, label) => {
    const [cx, cy, length] = [x(dot.x), y(dot.y), CHARACTER_WIDTH * label.length];
    const place = (x, y, anchor, at) => ({ x, y, width: length, height: 12, anchor, at, label });
    return [
      place(cx + 8, cy - 6, "start", cx + 8),
      place(cx - 8 - length, cy - 6, "end", cx - 8),
      place(cx - length / 2, cy - 19, "middle", cx),
      place(cx - length / 2, cy + 7, "middle", cx),
      place(cx + 5 - length, cy + 7, "end", cx + 5),
      place(cx + 5 - length, cy - 19, "end", cx + 5),
    ];
  };
  for (const dot of [...dots].reverse()) { // the best is drawn last, on top
    node.append(svg("circle", { class: "dot", cx: x(dot.x), cy: y(dot.y), r: 5, fill: dot.colour }, svg("title", {}, dot.tip)));
  }
  for (const dot of dots) {
    const box = dot.labels.flatMap((label) => placesAround(dot, label)).find(isFree);
    if (!box) continue;
    taken.push(box);
    node.append(svg("text", { class: "dot-label", x: box.at, y: box.y + 10, "text-anchor": box.anchor }, box.label));
  }
  return node;
}
