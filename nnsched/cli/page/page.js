// What all parts of the page share. Text from the model only ever becomes text nodes.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const PALETTE = ["#e08a00", "#14a07a", "#b565c9", "#e0526a", "#9a9a1c", "#22a7c4", "#a06b45"];
const CPU = "#3f7fe0", NO_DEVICE = "#8a93a3";

const others = report.devices.map((device) => device.name).filter((name) => name !== "cpu");
const colour = (name) => (name === "cpu" ? CPU : (PALETTE[others.indexOf(name) % PALETTE.length] ?? NO_DEVICE));
const simulated = new Set(report.devices.filter((device) => device.simulated).map((device) => device.name));
const label = (name) => (name ?? "the runtime") + (simulated.has(name) ? " (simulated)" : "");
const tint = (name) => `--device: ${colour(name)}`;
const pair = ({ alignment, padding }) => `(${alignment}, ${padding})`;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const chip = (name, text = label(name)) => html("span", { class: "chip", style: tint(name) }, text);

function scaled(value, units) {
  const [factor, unit] = units.find(([factor]) => value >= factor) ?? units.at(-1);
  return `${Number((value / factor).toPrecision(3))}\u00a0${unit}`;
}

const duration = (seconds) => scaled(seconds, [[1, "s"], [1e-3, "ms"], [1e-6, "µs"], [1e-9, "ns"]]);
const size = (bytes) => scaled(bytes, [[1e6, "MB"], [1e3, "kB"], [1, "B"]]);
const most = (values) => values.reduce((a, b) => Math.max(a, b), 0);

// A selection is {node}, {step} or {}.
const select = (selection) => document.dispatchEvent(new CustomEvent("choose", { detail: selection }));
const onSelect = (react) => document.addEventListener("choose", (event) => react(event.detail));

document.title = `${report.model} · nnsched`;
byId("title").append(report.model);
filled(byId("facts"), {}, [
  report.facts.map((fact) => html("p", {}, fact)),
  report.warnings.map((warning) => html("p", { class: "warning" }, `Warning: ${warning}`)),
]);

