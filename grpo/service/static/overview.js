// The top of the page: the run's state and its main figures.

const SETS_IN_FIGURES = 2;
const TONES = {
  running: "good",
  paused: "warn",
  suspended: "warn",
  unreadable: "warn",
  failed: "bad",
  killed: "bad",
  unreachable: "bad",
};

function figure(label, value, ...notes) {
  const note = make("span", "", notes.filter(Boolean).map((text) => ` ${text}`));
  return Object.assign(make("div", "figure dim", make("div", "", label), make("b", "", value), note), { key: label });
}

const isWarming = (status) => status.warm_start_step < status.warm_start_steps;

function stateOf({ status, lost }) {
  if (!status.alive || status.error) return status.state;
  if (lost) return lost;
  if (status.pending?.includes("stop")) return "stopping";
  return status.evaluating ? "evaluating" : isWarming(status) ? "warm start" : status.state;
}

const toneOf = (run) => `badge ${run.status.state === "stopped" ? "" : (TONES[stateOf(run)] ?? "info")}`;

function showOverview(run) {
  const { status } = run;
  document.title = `${run.name} · ${stateOf(run)} · step ${number(status.step)}`;
  fill(byId("name"), run.name);
  fill(byId("model"), run.model, !isLive(run) && ` · as of ${timeOfDay(status.updated)}`);
  fill(byId("state"), stateOf(run));
  Object.assign(byId("state"), { hidden: false, className: toneOf(run) });
  Object.assign(byId("progress"), { max: status.steps, value: status.step });
  fill(byId("figures"), figuresOf(run));
}

// Steps are noisy, so the first and the last value are each the mean of a few points.
function endsOf(run, name) {
  const values = (run.training.series[name] ?? []).filter((value) => value != null);
  const few = Math.min(Math.ceil(values.length / 5), 5);
  return values.length > 1 ? [mean(values.slice(0, few)), mean(values.slice(-few))] : values;
}

const fromStart = (values) => values.length > 1 && `from ${number(values[0])}`;

// A set's last reward and its standard error, as texts.
function lastReward({ evaluation }, set) {
  const [rewards, errors] = ["reward", "reward_stderr"].map((name) => evaluation.series[`eval/${set}/${name}`] ?? []);
  const last = rewards.findLastIndex((value) => value != null);
  return [number(rewards[last]), errors[last] != null && plusMinus(errors[last])];
}

const evaluationTitle = (set) => (set === "eval" ? "Evaluation" : `Evaluation: ${set}`);

// Of many sets, the table of scores has each.
function evaluationFigures(run) {
  const sets = evaluationSets(run);
  const rewardsOf = (set) => (run.evaluation.series[`eval/${set}/reward`] ?? []).filter((value) => value != null);
  if (sets.length <= SETS_IN_FIGURES) {
    return sets.map((set) => figure(evaluationTitle(set), ...lastReward(run, set), fromStart(rewardsOf(set))));
  }
  const ends = [0, -1].map((end) => mean(sets.map((set) => rewardsOf(set).at(end))));
  return figure(`Evaluation: mean of ${sets.length} sets`, number(ends[1]), run.status.eval_step && fromStart(ends));
}

function bestStepFigure(run) {
  const step = bestStep(run);
  if (!step) return null;
  const scores = run.scores.filter(({ best }) => best);
  const label = scores.length > 1 ? "mean score" : "score";
  const score = scores.length > 0 && `${label} ${number(mean(scores.map(({ best }) => best.value)))}`;
  const lead = button("link", number(step), () => {
    if (scores.length < 2) return readEpisodes({ set: evaluationSets(run)[0], step });
    byId("scores").focus();
  });
  return figure("Best step", Object.assign(lead, { ariaLabel: `Best step: ${number(step)}` }), score);
}

function figuresOf(run) {
  const { status, training } = run;
  const trend = (label, ends) => ends.length > 0 && figure(label, number(ends.at(-1)), fromStart(ends));
  const seconds = total(training, "step_seconds") - total(training, "pause_seconds");
  const saved = status.checkpoint_step;
  return [
    isWarming(status) && figure("Warm start", number(status.warm_start_step), `of ${number(status.warm_start_steps)}`),
    figure("Step", number(status.step), `of ${number(status.steps)}`),
    isLive(run) ? figure("Time left", duration(status.seconds_left)) : figure("Time taken", duration(seconds)),
    trend("Reward", endsOf(run, "reward")),
    trend("Teacher KL", endsOf(run, "teacher_kl")),
    evaluationFigures(run),
    bestStepFigure(run),
    figure("Trained tokens/s", number(seconds ? total(training, "trained_tokens") / seconds : null)),
    figure("Checkpoint", saved ? `step ${number(saved)}` : "none"),
  ];
}
