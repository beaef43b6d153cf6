// The curves. They share one range of steps and one cursor.

const SMOOTHED_FROM = 25; // points

const charts = new Map(); // by title and series, so that one whose series change is made anew
const curves = { range: null, onZoom() {}, onStep() {} };

const cssColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

// Each has series as [name, label]. Among several runs only the first is drawn, or with `each`, a chart for each.
function chartsFor(runs) {
  const everyRun = (names) => [...new Set(runs.flatMap(names))];
  const sets = everyRun(evaluationSets),
    merged = runs.some((run) => run.training.width > 1);
  const spiky = (name) =>
    merged
      ? [
          [name, "mean"],
          [`peak/${name}`, "largest"],
        ]
      : [[name, ""]];
  const one = (title, name, help, more) => ({ title, help, series: [[name, ""]], ...more });
  const passed = (title, prefix) => ({
    title: `Passed: ${title}`,
    help: "Share of prompts that one of k completions passes.",
    series: everyRun((run) => namesUnder(run.evaluation, `${prefix}/pass@`)).map((k) => [
      `${prefix}/pass@${k}`,
      `pass@${k}`,
    ]),
    format: percent,
  });
  // Several rewards get a chart each: in their sum, a bonus for the format could pass a wrong answer.
  const passes = (set) => {
    const prefix = `eval/${set}/passes/`;
    const rewards = everyRun((run) => namesUnder(run.evaluation, prefix).map((name) => name.split("/pass@")[0]));
    if (rewards.length < 2) return [passed(set, `eval/${set}`)];
    return rewards.map((reward) => passed(`${set}, ${reward}`, prefix + reward));
  };
  const tasks = everyRun((run) => namesUnder(run.training, "tasks/").map((name) => name.split("/")[0]));
  const byTask = (title, metric, help) =>
    tasks.length > 1 ? [{ title, help, series: tasks.map((task) => [`tasks/${task}/${metric}`, task]), each: true }] : [];
  return [
    one("Reward", "reward", "Mean over all scored episodes, dropped ones too.", { large: true }),
    {
      title: "Evaluation",
      help: "Mean reward on each set.",
      series: sets.map((set) => [`eval/${set}/reward`, set]),
      large: true,
      each: true,
    },
    ...everyRun((run) => namesUnder(run.training, "rewards/")).map((name) =>
      one(`Reward: ${name}`, `rewards/${name}`, "Before weights and penalties."),
    ),
    ...byTask("Reward by task", "reward", "Mean over the task's scored episodes."),
    ...byTask("Groups by task", "groups", "Groups that were trained on."),
    ...sets.flatMap(passes),
    {
      title: "Length",
      help: "Tokens of a completion.",
      series: [
        ["completion_tokens", "mean"],
        ["peak/completion_tokens_max", "longest"],
      ],
    },
    one("Entropy", "entropy", "How much the model still explores, in nats a token."),
    { title: "Gradient norm", help: "Before clipping.", series: spiky("grad_norm") },
    {
      title: "Log-probability gap",
      help: "Mean absolute difference between generator and learner.",
      series: spiky("logprob_gap"),
    },
    {
      title: "Staleness",
      help: "Steps between sampling and training.",
      series: [
        ["staleness_mean", "mean"],
        ["peak/staleness_max", "largest"],
      ],
    },
    one("Truncated", "truncated_share", "Share of completions that were cut.", { format: percent }),
    one("Flat groups", "flat_share", "Share of groups whose rewards were all equal.", { format: percent }),
    one("Clipped tokens", "clip_share", "Share of tokens whose probability ratio was clipped.", { format: percent }),
    one("Loss", "loss", "It is near 0 by design, and does not fall as the model learns."),
    one("KL", "kl", "Against the starting model."),
    one("Teacher KL", "teacher_kl", "Reverse KL divergence from the teacher, in nats a token."),
    one("Tokens a second", "tokens_per_second", "Trained tokens."),
  ].flatMap((chart) => {
    if (runs.length === 1) return chart;
    const titled = (series) => ({
      ...chart,
      title: [chart.title, series[1]].filter(Boolean).join(", "),
      series: [series],
    });
    return chart.series.slice(0, chart.each ? Infinity : 1).map(titled);
  });
}

function linesOf(chart, runs) {
  return runs.flatMap((run, place) =>
    chart.series.flatMap(([name, label], index) => {
      const sparse = name.startsWith("eval/"),
        { steps, series } = sparse ? run.evaluation : run.training;
      const colour = `--c${(runs.length > 1 ? place : index) % 8}`;
      const peak = name.startsWith("peak/"),
        values = series[name];
      const smooth = byId("smooth").checked && !sparse && !peak && steps.length >= SMOOTHED_FROM;
      return values
        ? { label: runs.length > 1 ? chart.large && run.name : label, colour, sparse, peak, smooth, steps, values }
        : [];
    }),
  );
}

// A centred, triangular window: unlike a running mean it doesn't lag.
function smoothed(values) {
  const reach = Math.ceil(Math.sqrt(values.length) / 2.5);
  return values.map((own, middle) => {
    let sum = 0,
      weights = 0;
    for (let offset = -reach; offset <= reach; offset++) {
      const value = values[middle + offset],
        weight = reach + 1 - Math.abs(offset);
      if (value != null) [sum, weights] = [sum + weight * value, weights + weight];
    }
    return own == null ? null : sum / weights;
  });
}

function showCharts(runs) {
  const last = Math.max(2, ...runs.map((run) => run.training.steps.at(-1) ?? 0));
  const width = Math.max(...runs.map((run) => run.training.width));
  const shown = new Map();
  for (const spec of chartsFor(runs)) {
    const lines = linesOf(spec, runs),
      key = JSON.stringify([spec.title, lines.map((line) => [line.label, line.colour, line.smooth])]);
    if (lines.length) shown.set(key, { chart: charts.get(key) ?? new Chart(spec, lines), lines });
  }
  for (const [key, chart] of charts) if (!shown.has(key)) chart.remove();
  charts.clear();
  for (const [key, { chart }] of shown) charts.set(key, chart);
  const cards = [...charts.values()].map((chart) => chart.card),
    grid = byId("charts");
  if (cards.some((card, index) => grid.children[index] !== card)) grid.replaceChildren(...cards);
  for (const { chart, lines } of shown.values()) chart.draw(lines, curves.range ?? [0, last]);
  const means = width > 1 ? `A point is the mean of ${width} steps. ` : "";
  fill(
    byId("curves-note"),
    cards.length ? `${means}Drag to zoom; click a step to read its episodes.` : "They begin with the first step.",
  );
  byId("unzoom").hidden = !curves.range;
}

class Chart {
  constructor(spec, lines) {
    this.format = spec.format ?? number;
    this.legend = make("div", "legend");
    this.step = make("span", "dim");
    this.box = make("div", "plot");
    const title = Object.assign(make("h3", "", spec.title), { title: spec.help });
    this.card = make(
      "div",
      `card chart ${spec.large ? "large" : ""}`,
      make("div", "line", title, this.step),
      this.legend,
      this.box,
    );
    this.options = this.optionsFor(lines);
    this.resizing = new ResizeObserver(() => this.plot?.setSize(this.size()));
    this.resizing.observe(this.box);
  }

  size() {
    return { width: this.box.clientWidth, height: this.box.clientHeight };
  }

  optionsFor(lines) {
    const rule = { stroke: () => cssColour("--line"), width: 1 };
    const axis = {
      stroke: () => cssColour("--dim"),
      font: "11px system-ui, sans-serif",
      ticks: { show: false },
      gap: 4,
    };
    const whole = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 6 });
    const tick = (value) => (Math.abs(value) >= 1e4 ? compact(value) : this.format(value));
    const seriesOf = ({ colour, sparse, peak }, index, faint) => ({
      stroke: () => cssColour(colour),
      alpha: faint ? 0.25 : peak ? 0.5 : 1,
      width: faint || peak ? 1 : 1.75,
      spanGaps: true,
      points: {
        show: () => this.lines[index].steps.length < (sparse ? 60 : 3),
        size: 6,
        fill: () => cssColour(colour),
      },
    });
    return {
      legend: { show: false },
      padding: [10, 20, 0, 0],
      scales: {
        x: { time: false, range: () => this.range },
        y: { range: (_, low, high) => this.valueRange(low, high) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          space: 55,
          incrs: whole,
          grid: { show: false },
          values: (_, steps) => steps.map((step) => (step >= 1e4 ? compact(step) : number(step))),
        },
        { ...axis, size: 50, space: 26, grid: rule, values: (_, values) => values.map(tick) },
      ],
      series: [
        {},
        ...lines.flatMap((line, index) =>
          (line.smooth ? [true, false] : [false]).map((faint) => seriesOf(line, index, faint)),
        ),
      ],
      cursor: { y: false, sync: { key: "steps" }, points: { show: false }, drag: { setScale: false, dist: 6 } },
      hooks: { setCursor: [() => this.showValues()], setSelect: [(plot) => this.zoom(plot)] },
    };
  }

  valueRange(low, high) {
    const [bottom, top] = low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1];
    return [bottom, this.format === percent ? Math.min(top, 1) : top];
  }

  draw(lines, range) {
    Object.assign(this, { lines, range });
    const data = uPlot.join(
      lines.map(({ steps, values, smooth }) => [steps, values, ...(smooth ? [smoothed(values)] : [])]),
    );
    if (this.plot) {
      this.plot.setData(data);
    } else {
      this.plot = new uPlot({ ...this.options, ...this.size() }, data, this.box);
      // On a touch screen a tap is for reading the values.
      this.plot.over.addEventListener(
        "click",
        (event) => event.pointerType !== "touch" && curves.onStep(Math.round(this.cursorStep())),
      );
    }
    this.showValues();
  }

  cursorStep() {
    return this.plot?.cursor.left >= 0 ? this.plot.posToVal(this.plot.cursor.left, "x") : null;
  }

  showValues() {
    const wanted = this.cursorStep() ?? this.range[1];
    const distance = (steps, index) => Math.abs(steps[index] - wanted);
    const nearest = ({ steps }) =>
      steps.reduce((best, _, index) => (distance(steps, index) < distance(steps, best) ? index : best), 0);
    const entry = (line) =>
      make(
        "span",
        "",
        dot(line.colour),
        line.label && `${line.label} `,
        make("b", "", this.format(line.values[nearest(line)])),
      );
    fill(this.legend, this.lines.map(entry));
    const steps = new Set(this.lines.map((line) => line.steps[nearest(line)]));
    fill(this.step, steps.size === 1 && `step ${number([...steps][0])}`);
  }

  zoom(plot) {
    const { left, width } = plot.select;
    if (width < 6) return;
    const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
    for (const chart of charts.values()) chart.plot.setSelect({ left: 0, width: 0 }, false);
    curves.onZoom(range);
  }

  remove() {
    this.resizing.disconnect();
    this.plot.destroy();
    this.card.remove();
  }
}
