// The top of the page: the state, what is wrong, the main figures, and the comparison of runs.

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
  const note = notes.filter(Boolean).map((text) => ` ${text}`);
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
  fill(byId("model"), run.model, !isLive(run) && ` · as of ${new Date(status.updated).toLocaleString()}`);
  fill(byId("state"), stateOf(run));
  Object.assign(byId("state"), { hidden: false, className: toneOf(run) });
  Object.assign(byId("progress"), { max: status.steps, value: status.step });
  fill(byId("alerts"), alertsOf(run));
  fill(byId("figures"), figuresOf(run));
}

// Each is a label and a filter.
function links(...leads) {
  const buttons = leads.filter(Boolean).map(([label, wanted]) => button("link", label, () => readEpisodes(wanted)));
  return buttons.length > 0 && make("div", "line", buttons);
}

function failureOf(run) {
  const { error, step } = run.status;
  return notice(
    "bad",
    `The task "${error.task}" failed.`,
    make("div", "message", error.message),
    links(
      run.has_unfinished && ["Read the episodes that were dropped after the last step", { unfinished: true }],
      total(run.training, "fates/failed") > 0 && ["Read the failed episodes", { fate: "failed" }],
      step > 0 && ["Read the last step's episodes", { step }],
    ),
  );
}

function warningOf({ name, message, task, step, episodes }) {
  const where = [task && ` in ${task}`, step != null && `, at step ${number(step)}`].filter(Boolean).join("");
  const lead = ({ step, group_id }) => [
    `Read group ${group_id} of step ${number(step)}`,
    { step, first_step: step, group_id },
  ];
  const alert = notice("warn", `Warning: ${name.replaceAll("_", " ")}${where}.`, message, links(...episodes.map(lead)));
  return Object.assign(alert, { key: `${name} ${task}` });
}

const skippedSteps = ({ training }) => training.steps.filter((_, index) => training.series.skipped?.[index]);

function alertsOf(run) {
  const { status } = run,
    skipped = skippedSteps(run).slice(-5);
  const reason = status.stop_reason === "steps" ? null : status.stop_reason;
  const ending = { mastered: "Nearly every group gets the best reward." }[reason];
  const logged = status.recent_warnings.toReversed();
  const isNew = ({ time }) => status.alive && new Date(status.updated) - new Date(time) < 15 * 60e3;
  const entry =
    (tone) =>
    ({ time, message }) =>
      notice(tone, new Date(time).toLocaleString(), message);
  const older = logged.filter((warning) => !isNew(warning)).map(entry(""));
  const rollback = ({ from_step, to_step, lr }) =>
    notice(
      "info",
      `Rolled back from step ${number(from_step)} to step ${number(to_step)}.`,
      `The learning rate became ${number(lr)}.`,
    );
  const near = run.training.width > 1 ? "near " : "";
  return [
    status.error && failureOf(run),
    status.state === "killed" && notice("bad", "Killed.", `It has given no sign of life since ${status.updated}.`),
    status.healthy === false &&
      !status.error &&
      notice("bad", "Slow or stalled.", `It has made no progress for ${duration(status.quiet_seconds)}.`),
    reason &&
      notice("info", `Ended by: ${reason}.`, ending ?? (status.state === "stopped" && "The same command resumes it.")),
    status.warnings.map(warningOf),
    (status.rollbacks ?? []).map(rollback),
    skipped.length > 0 &&
      notice(
        "info",
        "Skipped, as the gradient was not finite:",
        links(...skipped.map((step) => [`${near}step ${number(step)}`, { step }])),
      ),
    logged.filter(isNew).map(entry("warn")),
    older.length > 0 && make("details", "", make("summary", "dim", "Earlier warnings in the log"), older),
  ];
}

// Steps are noisy, so the first and the last value are each the mean of a few points.
function endsOf(run, name) {
  const values = (run.training.series[name] ?? []).filter((value) => value != null);
  const few = Math.min(Math.ceil(values.length / 5), 5);
  return values.length > 1 ? [mean(values.slice(0, few)), mean(values.slice(-few))] : values;
}

// A set's last score and its standard error, as texts.
function scoreOf({ evaluation }, set) {
  const [rewards, errors] = ["reward", "reward_stderr"].map((name) => evaluation.series[`eval/${set}/${name}`] ?? []);
  const last = rewards.findLastIndex((value) => value != null);
  return [number(rewards[last]), errors[last] != null && plusMinus(errors[last])];
}

const evaluationTitle = (set) => (set === "eval" ? "Evaluation" : `Evaluation: ${set}`);

function figuresOf(run) {
  const { status, training, evaluation } = run;
  const fromStart = (values) => values?.length > 1 && `from ${number(values.find((value) => value != null))}`;
  const trend = (label, ends) => ends.length > 0 && figure(label, number(ends.at(-1)), fromStart(ends));
  const seconds = total(training, "step_seconds") - total(training, "pause_seconds");
  const { checkpoint_step: saved, best_step: best } = status,
    sets = evaluationSets(run);
  return [
    isWarming(status) && figure("Warm start", number(status.warm_start_step), `of ${number(status.warm_start_steps)}`),
    figure("Step", number(status.step), `of ${number(status.steps)}`),
    isLive(run) ? figure("Time left", duration(status.seconds_left)) : figure("Time taken", duration(seconds)),
    trend("Reward", endsOf(run, "reward")),
    trend("Teacher KL", endsOf(run, "teacher_kl")),
    sets.map((set) =>
      figure(evaluationTitle(set), ...scoreOf(run, set), fromStart(evaluation.series[`eval/${set}/reward`])),
    ),
    best &&
      figure(
        "Best step",
        button("link", number(best), () => readEpisodes({ set: sets[0], step: best })),
      ),
    figure("Trained tokens a second", number(seconds ? total(training, "trained_tokens") / seconds : null)),
    figure("Checkpoint", saved ? `step ${number(saved)}` : "none"),
  ];
}

function showComparison(runs, chosen) {
  byId("comparison").hidden = runs.length < 2;
  if (runs.length < 2) return;
  const union = (names) => [...new Set(runs.flatMap(names))];
  const row = (label, cell) => [label, ...runs.map(cell)];
  const text = ({ settings }, key) =>
    (typeof settings[key] === "string" ? settings[key] : JSON.stringify(settings[key] ?? undefined)) ?? "–";
  // Only a run with a checkpoint has its rows' fingerprint, and a reward that one run lacks needs only two rows.
  const isDetail = (key) => /\(rows\)$|rewards\.[^.]+\.(?!use$|weight$|args\.)/.test(key);
  const comparable = (key) => runs.filter((run) => key in run.settings || !isDetail(key));
  const differs = (key) => new Set(comparable(key).map((run) => text(run, key))).size > 1;
  const name = (run, index) => [
    dot(`--c${index}`),
    Object.assign(
      button("link", run.name, () => go({ run: run.name })),
      { ariaPressed: run === chosen },
    ),
  ];
  const rows = [
    row("State", (run) => make("span", toneOf(run), stateOf(run))),
    row("Step", (run) => number(run.status.step)),
    row("Reward", (run) => number(endsOf(run, "reward").at(-1))),
    ...union(evaluationSets).map((set) =>
      row(evaluationTitle(set), (run) => scoreOf(run, set).filter(Boolean).join(" ")),
    ),
    row("Warnings", (run) => run.status.warnings.map(({ name }) => name).join(", ") || "none"),
    ...union((run) => Object.keys(run.settings))
      .filter(differs)
      .sort()
      .map((key) => row(make("code", "", key), (run) => text(run, key))),
  ];
  fill(byId("comparison"), table(row("Run", name), rows));
}
