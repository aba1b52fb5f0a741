// The page's data, and what every other script needs. The runs are in the order of the ranking.
const byId = (id) => document.getElementById(id);
const { works, runs } = JSON.parse(byId("data").textContent);
const runsByName = new Map(runs.map((run) => [run.name, run]));

// Strings among the children become text, so what a user wrote is never read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const badge = (run) => html("span", { class: "badge", "data-verdict": run.verdict }, run.verdict);
const distinct = (values) => [...new Set(values)];

// Three significant digits, or all the whole ones.
const figure = (value) =>
  value.toLocaleString("en", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
