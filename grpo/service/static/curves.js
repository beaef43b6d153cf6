// Which charts there are, and their lines. They share one range of steps.

const SMOOTHED_FROM = 25; // points
const PENALISED_HELP = "Share of episodes on which the agent or the environment failed.";

const charts = new Map(); // by title

// Each has series as [name, label, filter, colour], where the filter finds the episodes behind a point.
// Among several runs only the first series is drawn, or with `each`, a chart for each.
function chartsFor() {
  const sets = drawnSets();
  const tasks = drawnTasks();
  const inTraining = (prefix) => inAnyRun((run) => namesUnder(run.training, prefix));
  const inEvaluation = (prefix) => inAnyRun((run) => namesUnder(run.evaluation, prefix));
  const valuesOf = (run, name) => (run.training.series[name] ?? []).flatMap((value) => value?.toPrecision(6) ?? []);
  const varies = (name) => inAnyRun((run) => valuesOf(run, name)).length > 1;
  const one = (title, name, help, more, filter) => ({ title, help, series: [[name, "", filter]], ...more });
  const withPeak = (title, help, name, peak, more) => ({
    title,
    help,
    series: [
      [name, peak && "mean"],
      [`peak/${peak}`, "largest"],
    ],
    ...more,
  });
  const spiky = (title, help, name, more) =>
    withPeak(title, help, name, runs.some((run) => run.training.width > 1) && name, more);
  const bySet = (title, metric, help, more) => {
    const ofSets = sets.map((set) => tasks.indexOf(set.split("/")[0]));
    const colours = new Set(ofSets).size === sets.length && !ofSets.includes(-1) ? ofSets : []; // those of the tasks
    const series = sets.map((set, index) => [`eval/${set}/${metric}`, set, { set }, colours[index]]);
    return { title, help, series, each: true, ...more };
  };
  const byTask = (title, metric, help, more, filter) => {
    const series = tasks.map((task) => [`tasks/${task}/${metric}`, task, { task, ...filter }]);
    return inAnyRun(tasksOf).length > 1 && { title: `${title} by task`, help, series, each: true, ...more };
  };
  const passed = (title, set, prefix) => ({
    title: `Passed: ${title}`,
    help: "Share of prompts that one of k completions passes.",
    series: inEvaluation(`${prefix}/pass@`).map((k) => [`${prefix}/pass@${k}`, `pass@${k}`, { set }]),
    format: percent,
  });
  // Several rewards get a chart each: in their sum, a bonus for the format could pass a wrong answer.
  const passes = (set) => {
    const rewards = new Set(inEvaluation(`eval/${set}/passes/`).map((name) => name.split("/pass@")[0]));
    if (rewards.size < 2) return passed(set, set, `eval/${set}`);
    return [...rewards].map((reward) => passed(`${set}, ${reward}`, set, `eval/${set}/passes/${reward}`));
  };
  const ofDrawnTasks = tasks.flatMap((task) => inTraining(`tasks/${task}/rewards/`));
  const hasAllTasks = tasks.length === inAnyRun(tasksOf).length;
  const rewards = inTraining("rewards/").filter((name) => hasAllTasks || ofDrawnTasks.includes(name));
  const shares = { format: percent };
  const { truncation: cut, flat_groups: flat, errors: penalized } = EVIDENCE;
  const isEverAbove0 = (name) => runs.some((run) => run.training.series[name]?.some(Boolean));
  const best = (run) => (bestStep(run) ? [{ step: bestStep(run), tone: "good", label: "best" }] : []);
  const rollbacks = ({ status }) =>
    (status.rollbacks ?? []).map((each) => ({ step: each.to_step, tone: "warn", label: "rollback" }));
  const skips = (run) => skippedSteps(run).map((step, index) => ({ step, tone: "bad", label: index ? "" : "skipped" }));
  return [
    one("Reward", "reward", "Mean over all scored episodes, dropped ones too.", { large: true, marks: rollbacks }),
    one("Teacher KL", "teacher_kl", "Reverse KL divergence from the teacher, in nats a token.", { large: true }),
    byTask("Reward", "reward", "Mean over the task's scored episodes.", { large: true }),
    bySet("Evaluation", "reward", "Mean reward on each set, with its standard error.", { large: true, marks: best }),
    byTask("Length", "completion_tokens", "Mean tokens of a completion."),
    byTask("Truncated", "truncated_share", "Share of completions that were cut.", shares, cut),
    byTask("Flat groups", "flat_share", "Share of groups whose rewards were all equal.", shares, flat),
    isEverAbove0("penalized_share") && byTask("Penalised", "penalized_share", PENALISED_HELP, shares, penalized),
    byTask("Groups", "groups", "Groups that were trained on.", { absent: 0 }),
    ...rewards.flatMap((name) => [
      one(`Reward: ${name}`, `rewards/${name}`, "Before weights and penalties."),
      rewards.length > 1 && bySet(`Evaluation of ${name}`, `rewards/${name}`, "Before weights and penalties."),
    ]),
    ...sets.flatMap(passes),
    ...inTraining("logged/").map((name) =>
      one(`Logged: ${name}`, `logged/${name}`, "Mean of what a reward gave to log_metric."),
    ),
    withPeak("Length", "Tokens of a completion.", "completion_tokens", "completion_tokens_max"),
    one("Entropy", "entropy", "How much the model still explores, in nats a token."),
    spiky("Gradient norm", "Before clipping.", "grad_norm", { marks: skips }),
    spiky("Log-probability gap", "Mean absolute difference between generator and learner.", "logprob_gap"),
    withPeak("Staleness", "Steps between sampling and training.", "staleness_mean", "staleness_max"),
    one("Truncated", "truncated_share", "Share of completions that were cut.", shares, cut),
    one("Flat groups", "flat_share", "Share of groups whose rewards were all equal.", shares, flat),
    isEverAbove0("fates/failed") &&
      one("Failed episodes", "fates/failed", "They were dropped without a reward.", {}, { fate: "failed" }),
    isEverAbove0("penalized_share") && one("Penalised episodes", "penalized_share", PENALISED_HELP, shares, penalized),
    varies("calls_per_episode") && one("Calls an episode", "calls_per_episode", "Answers of the model."),
    one("Clipped tokens", "clip_share", "Share of tokens whose probability ratio was clipped.", shares),
    one("Loss", "loss", "Without a teacher it is near 0 by design, and does not fall as the model learns."),
    one("KL", "kl", "Against the starting model."),
    varies("lr") && one("Learning rate", "lr", "As the schedule and any rollback have set it.", { marks: rollbacks }),
    one("Tokens a second", "tokens_per_second", "Trained tokens."),
    one("Warm start loss", "loss", "Of the supervised steps before step 1.", { kind: "warm_start" }),
  ].flatMap((chart) => {
    if (!chart || runs.length === 1) return chart || [];
    const titled = (series) => ({
      ...chart,
      title: [chart.title, series[1]].filter(Boolean).join(", "),
      series: [series],
    });
    return chart.series.slice(0, chart.each ? Infinity : 1).map(titled);
  });
}

function linesOf(chart) {
  return runs.flatMap((run, place) =>
    chart.series.flatMap(([name, label, filter, colour], index) => {
      const [sparse, peak] = [name.startsWith("eval/"), name.startsWith("peak/")];
      const { steps, series, width } = run[chart.kind ?? (sparse ? "evaluation" : "training")];
      const values = series[name]?.map((value) => value ?? chart.absent ?? null);
      const errors = series[`${name}_stderr`];
      if (!values) return [];
      const points = steps.flatMap((step, at) =>
        values[at] == null ? [] : { step, value: values[at], error: errors?.[at] ?? 0 },
      );
      return {
        ...{ run, filter, sparse, peak, steps, values, points },
        label: runs.length > 1 ? run.name : label,
        colour: `--c${(runs.length > 1 ? place : (colour ?? index)) % 8}`,
        smooth: byId("smooth").checked && !sparse && !peak && points.length >= SMOOTHED_FROM,
        width: sparse ? 1 : width,
        end: chart.kind ? steps.at(-1) : run.status.step,
      };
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

const allSteps = (kind) => [0, Math.max(2, ...runs.map((run) => run[kind].steps.at(-1) ?? 0))];

// A range that has all steps is no zoom, so that the charts go on following the run.
function zoomTo(first, last) {
  const [, end] = allSteps("training");
  const from = Math.max(Math.floor(first), 0);
  const to = Math.min(Math.ceil(last), end);
  go({ zoom: from === 0 && to === end ? null : `${from}-${to}` });
}

function startZoom() {
  const form = byId("zoom");
  const { first, last } = form.elements;
  form.onchange = () => {
    const from = Number(first.value);
    const to = Number(last.value) || allSteps("training")[1];
    if (form.reportValidity() && from < to) zoomTo(from, to);
    else showZoom();
  };
  byId("unzoom").onclick = () => {
    document.querySelector(".plot").focus({ preventScroll: true }); // as this button goes
    go({ zoom: null });
  };
}

function showZoom() {
  const form = byId("zoom");
  const range = zoomed() ?? ["", ""];
  byId("unzoom").hidden = !zoomed();
  [form.elements.first, form.elements.last].forEach((field, end) => {
    if (field !== document.activeElement) field.value = range[end]; // or an update would undo what is being typed
  });
}

function showCharts() {
  const width = Math.max(...runs.map((run) => run.training.width));
  byId("smooth").checked = place().smooth !== "no";
  const shown = new Map(chartsFor().map((spec) => [spec.title, { spec, lines: linesOf(spec) }]));
  for (const [title, { lines }] of shown) if (!lines.length) shown.delete(title);
  for (const [title, chart] of charts) if (!shown.has(title) && charts.delete(title)) chart.remove();
  for (const [title, { spec }] of shown) if (!charts.has(title)) charts.set(title, new Chart(spec));
  const cards = (isLarge) =>
    [...shown].flatMap(([title, { spec }]) => (Boolean(spec.large) === isLarge ? charts.get(title).card : []));
  arrange(byId("large-charts"), cards(true));
  arrange(byId("charts"), cards(false));
  for (const [title, { spec, lines }] of shown) {
    const range = spec.kind ? allSteps(spec.kind) : (zoomed() ?? allSteps("training"));
    charts.get(title).draw(lines, spec.marks?.(chosen) ?? [], range);
  }
  const means = width > 1 ? `A point is the mean of ${width} steps. ` : "";
  const count = inAnyRun(tasksOf).length;
  const some = count > MOST_DRAWN ? `${drawnTasks().length} of ${count} tasks are drawn; the table picks them. ` : "";
  const how = matchMedia("(pointer: coarse)").matches ? "tap a point, and then its step," : "click a point";
  fill(
    byId("curves-note"),
    shown.size ? `${some}${means}Drag to zoom; ${how} to read its episodes.` : "They begin with the first step.",
  );
  showZoom();
}
