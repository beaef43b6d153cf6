// What every part of the page uses. All text goes through `make`, so none is ever read as markup.

const FATES = { trained: "--c2", flat: "--grey", truncated: "--c1", stale: "--c3", failed: "--bad" };

const byId = (id) => document.getElementById(id);

// Control characters and text-direction overrides, with which a text could pass for another.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const printable = (text) => text.replace(UNSAFE, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(printable(String(child)));
  }
  return element;
}

function button(classes, label, action) {
  return Object.assign(make("button", classes, label), { onclick: action });
}

function dot(colour) {
  const element = make("span", "dot");
  element.style.background = `var(${colour})`;
  return element;
}

const notice = (tone, title, ...text) =>
  Object.assign(make("div", `alert ${tone}`, make("b", "", title), ...text), { key: title });

// With the class "stacking", a phone shows each row as a block, in which a cell has its column's label over it.
function table(heads, rows, classes = "", labels = heads) {
  const cell = (content, column) => {
    const element = make("td", "", content);
    element.dataset.label = printable(labels[column]);
    return element;
  };
  const head = make("tr", "", heads.map((content) => make("th", "", content)));
  return make("table", classes, head, rows.map((cells) => make("tr", "", cells.map(cell))));
}

// Names a control that an update may move, so that it gets the focus back.
function focusable(name, element) {
  element.dataset.focus = name;
  return element;
}

function fill(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  patch(parent, make("div", "", ...children));
  if (focused && document.activeElement.dataset.focus !== focused) {
    parent.querySelector(`[data-focus="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  }
}

// Changes the nodes that are there, so that the focus, a selection and a scroll position outlast an update.
function patch(parent, wanted) {
  const left = [...parent.childNodes];
  for (const node of [...wanted.childNodes]) {
    const index = left.findIndex((old) => old.nodeName === node.nodeName && old.key === node.key);
    if (index < 0) {
      parent.insertBefore(node, left[0] ?? null);
      continue;
    }
    const [old, ...passed] = left.splice(0, index + 1).reverse();
    for (const gone of passed) gone.remove();
    if (old instanceof Text) {
      if (old.data !== node.data) old.data = node.data;
      continue;
    }
    for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
      if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue;
      if (name === "style")
        old.style.cssText = node.style.cssText; // the page's policy forbids the attribute
      else if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
      else old.removeAttribute(name);
    }
    old.onclick = node.onclick;
    patch(old, node);
  }
  for (const gone of left) gone.remove();
}

// Makes these very nodes the parent's children, and moves as few as it can.
function arrange(parent, nodes) {
  for (const child of [...parent.children]) if (!nodes.includes(child)) child.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index]));
}

// The URL holds the view: the run, the zoom and the filters. So a link, a reload and the Back button all keep it.
const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function go(changes, how = "pushState") {
  const hash = String(
    new URLSearchParams(Object.entries({ ...place(), ...changes }).filter(([, value]) => value != null)),
  );
  if (hash !== location.hash.slice(1)) history[how](null, "", `#${hash}`);
  show();
}

function zoomed() {
  const [first, last] =
    place()
      .zoom?.match(/^(\d{1,12})-(\d{1,12})$/)
      ?.slice(1)
      .map(Number) ?? [];
  return first < last ? [first, last] : undefined;
}

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(1);
  return value.toLocaleString("en", size >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;
const plusMinus = (error) => `± ${number(Number(error.toPrecision(2)))}`;
const percent = (share) => (share == null ? "–" : `${+(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);

function duration(seconds) {
  if (seconds == null) return "–";
  const minutes = Math.floor(seconds / 60),
    hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.round(seconds)} s`;
}

// With its date, unless that is today.
function timeOfDay(text) {
  const time = new Date(text);
  const isToday = time.toDateString() === new Date().toDateString();
  return time.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

// The names after a prefix, as the rewards after "rewards/".
function namesUnder(curves, prefix) {
  return Object.keys(curves.series)
    .filter((name) => name.startsWith(prefix))
    .map((name) => name.slice(prefix.length));
}

// Each update brings new objects for the runs, so nothing that is remembered here outlasts one.
function onceForEach(compute) {
  const known = new WeakMap();
  return (run) => (known.has(run) ? known : known.set(run, compute(run))).get(run);
}

const evaluationSets = onceForEach((run) =>
  namesUnder(run.evaluation, "eval/").flatMap((name) => name.match(/^(.*)\/samples$/)?.[1] ?? []),
);
const tasksOf = onceForEach((run) => [
  ...new Set(namesUnder(run.training, "tasks/").map((name) => name.split("/")[0])),
]);
const isMix = (run) => tasksOf(run).length > 1;
const inAnyRun = (namesOf) => [...new Set(runs.flatMap(namesOf))];

// Whether the run itself serves this page, and not `grpo dashboard` or a report.
const isOwnPage = (run) => "can_evaluate" in run;
const isLive = (run) => Boolean(run.status.alive && run.heard && run.lost !== "unreachable");

// A point is a mean over the steps since the point before it.
function total(curves, name, [first, last] = [0, Infinity]) {
  return (curves.series[name] ?? []).reduce((sum, value, index) => {
    const step = curves.steps[index];
    return step < first || step > last ? sum : sum + (value ?? 0) * (step - (curves.steps[index - 1] ?? 0));
  }, 0);
}

function mean(values) {
  const known = values.filter((value) => value != null);
  return known.length ? known.reduce((sum, value) => sum + value) / known.length : null;
}

// Each value with its count, the commonest first.
function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

const least = (items, key) => items.reduce((best, item) => (key(item) < key(best) ? item : best), items[0]);
