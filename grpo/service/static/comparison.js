// Several runs side by side: their states, their tasks and scores, and the settings that differ.

const TASKS_NAMED = 10; // after a warning

function warningsInBrief(run) {
  const ofKind = ([kind, warnings]) => {
    const tasks = isMix(run) ? warnings.flatMap(({ task }) => task ?? []) : [];
    const leads = tasks.slice(0, TASKS_NAMED).map((task) => leadTo(task, { task, ...EVIDENCE[kind] }, run));
    const unnamed = tasks.length - leads.length;
    const where = leads.map((lead, index) => [index ? ", " : " in ", lead]);
    return make("div", "", kindName(kind), where, unnamed > 0 && ` and ${unnamed} more`);
  };
  return run.status.warnings.length ? warningsByKind(run).map(ofKind) : "none";
}

function taskInBrief(run, name) {
  const health = healthOfTasks(run).find(({ task }) => task === name);
  return health ? [`${number(health.reward)} `, stateBadge(health)] : "–";
}

// Each is a key, and each run's value as a text.
function differingSettings() {
  const text = ({ settings }, key) =>
    (typeof settings[key] === "string" ? settings[key] : JSON.stringify(settings[key] ?? undefined)) ?? "–";
  // Only a run with a checkpoint has its rows' fingerprint, and a reward that one run lacks needs only two rows.
  const isDetail = (key) => /\(rows\)$|rewards\.[^.]+\.(?!use$|weight$|args\.)/.test(key);
  // Likewise a task that one run lacks needs only the rows that say what it is.
  const taskOf = (key) => key.match(/^tasks\.([^.]+)\./)?.[1];
  const tasksIn = onceForEach((run) => new Set(Object.keys(run.settings).map(taskOf)));
  const saysWhat = (key) => /^tasks\.[^.]+\.(data\.train|agent\.(use|command)|environment\.use)$/.test(key);
  const lacksItsTask = (run, key) => taskOf(key) && !saysWhat(key) && !tasksIn(run).has(taskOf(key));
  const comparable = (key) => runs.filter((run) => key in run.settings || !(isDetail(key) || lacksItsTask(run, key)));
  const differs = (key) => new Set(comparable(key).map((run) => text(run, key))).size > 1;
  const keys = inAnyRun((run) => Object.keys(run.settings)).filter(differs);
  return keys.sort().map((key) => [key, runs.map((run) => text(run, key))]);
}

function showComparison() {
  byId("comparison").hidden = runs.length < 2;
  if (runs.length < 2) return;
  const row = (label, cell) => [label, ...runs.map(cell)];
  const name = (run, index) => {
    const chooser = button("link", run.name, () => go({ run: run.name }));
    return [dot(`--c${index}`), Object.assign(chooser, { ariaPressed: run === chosen })];
  };
  const atItsBest = (run, name) => withError(bestStep(run) && run.scores.find(({ set }) => set === name)?.best);
  const hasBest = runs.some(bestStep);
  const ofSet = (set) => [
    row(evaluationTitle(set), (run) => lastReward(run, set).filter(Boolean).join(" ")),
    hasBest && row(`Score at the best step: ${set}`, (run) => atItsBest(run, set)),
  ];
  const tasks = runs.some(isMix) ? drawnTasks() : [];
  const rows = [
    row("State", (run) => make("span", toneOf(run), stateOf(run))),
    row("Step", (run) => number(run.status.step)),
    row("Reward", (run) => number(endsOf(run, "reward").at(-1))),
    ...tasks.map((task) => row(`Task: ${task}`, (run) => taskInBrief(run, task))),
    row("Warnings", warningsInBrief),
    hasBest && row("Best step", (run) => number(bestStep(run))),
    ...drawnSets().flatMap(ofSet),
    ...differingSettings().map(([key, values]) => [make("code", "", key), ...values]),
  ];
  const labels = runs.map((run) => run.name);
  fill(byId("comparison"), table(row("Run", name), rows.filter(Boolean), "stacking", ["Run", ...labels]));
}
