// The health of each task of a mix, as a table that has the sickest first. It also decides which tasks are drawn.

const MOST_DRAWN = 8; // tasks, as there are so many colours
const LEAST_POINTS = 9; // to tell a trend by
const MOST_COMPARED = 20; // points at each end of a curve
const SIGMAS = 3; // as for the warnings

// From the sickest on. Each has its tone, and what it means.
const STATES = {
  falling: ["bad", "Its reward has fallen by over three standard errors."],
  failing: ["bad", "Over a quarter of its episodes are penalised for an error."],
  "no signal": ["bad", "Over three quarters of its groups are flat, and its reward has not risen."],
  "not rising": ["warn", "Its reward has not risen by more than its noise explains."],
  "too early": ["", "It has had too few steps to tell a trend."],
  "no reward": ["", "No reward has scored its episodes."],
  learning: ["good", "Its reward has risen by over three standard errors."],
  mastered: ["good", "Nearly every group gets the best reward."],
};

const NAMES = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "string" ? NAMES.compare(a, b) : a - b || 0);

function levelOf(values) {
  const middle = mean(values);
  const squares = values.reduce((sum, value) => sum + (value - middle) ** 2, 0);
  return { mean: middle, error: Math.sqrt(squares / (values.length - 1) / values.length) };
}

function stateOfATask({ points, change, noise, flat, penalized, kinds }, hasTeacher) {
  const hasMoved = points >= LEAST_POINTS && Math.abs(change) > SIGMAS * noise + 1e-9;
  if (kinds.includes("mastered")) return "mastered";
  if (hasMoved && change < 0) return "falling";
  if (kinds.includes("errors") || (points >= LEAST_POINTS && penalized > 0.25)) return "failing";
  if (hasMoved) return "learning";
  if (kinds.includes("flat_groups") || (points >= LEAST_POINTS && flat > 0.75 && !hasTeacher)) return "no signal";
  if (!points) return "no reward";
  return points < LEAST_POINTS ? "too early" : "not rising";
}

// Its figures are means over the last third of the task's own points, and the change is since the first third.
function healthOf(run, task, warnings) {
  const known = (metric) => (run.training.series[`tasks/${task}/${metric}`] ?? []).filter((value) => value != null);
  const few = (values) => Math.min(Math.ceil(values.length / 3), MOST_COMPARED);
  const latest = (values) => values.slice(-few(values));
  const rewards = known("reward");
  const then = levelOf(rewards.slice(0, few(rewards)));
  const now = levelOf(latest(rewards));
  const health = {
    task,
    points: rewards.length,
    reward: now.mean,
    change: rewards.length > 1 ? Number((now.mean - then.mean).toFixed(9)) : null,
    noise: Math.hypot(then.error, now.error),
    flat: mean(latest(known("flat_share"))),
    cut: mean(latest(known("truncated_share"))),
    penalized: mean(latest(known("penalized_share"))),
    kinds: warnings.map((warning) => warning.kind),
  };
  const state = stateOfATask(health, "teacher_kl" in run.training.series);
  return { ...health, state, isSick: ["bad", "warn"].includes(STATES[state][0]) };
}

const healthOfTasks = onceForEach((run) => {
  const warnings = Map.groupBy(run.status.warnings, (warning) => warning.task);
  const all = tasksOf(run).map((task) => healthOf(run, task, warnings.get(task) ?? []));
  const rank = ({ state }) => Object.keys(STATES).indexOf(state);
  all.sort((a, b) => rank(a) - rank(b) || b.kinds.length - a.kinds.length || compare(a.task, b.task));
  return all.map((health, place) => ({ ...health, place }));
});

function stateBadge({ state }) {
  const [tone, title] = STATES[state];
  return Object.assign(make("span", `badge ${tone}`, state), { title });
}

const shareColumn = (title, key, filter) => ({
  title,
  order: (health) => -(health[key] ?? 0),
  descends: true,
  cell: (health) => {
    if (!health[key]) return percent(health[key]);
    const lead = leadTo(percent(health[key]), { task: health.task, ...filter });
    return Object.assign(lead, { ariaLabel: `${title} in ${health.task}: ${percent(health[key])}` });
  },
});

// A first press on a column puts its worst first, which is the least `order`.
const TASK_COLUMNS = {
  task: { title: "Task", order: ({ task }) => task, cell: ({ task }) => leadTo(task, { task }) },
  state: { title: "State", order: ({ place }) => place, cell: stateBadge },
  reward: { title: "Reward", order: ({ reward }) => reward ?? Infinity, cell: ({ reward }) => number(reward) },
  change: { title: "Change", order: ({ change }) => change ?? Infinity, cell: ({ change }) => signed(change) },
  flat: shareColumn("Flat", "flat", { flat: true }),
  cut: shareColumn("Cut", "cut", { finish_reason: "length" }),
  penalized: shareColumn("Penalised", "penalized", { penalized: true }),
  warnings: {
    title: "Warnings",
    order: ({ kinds }) => -kinds.length,
    descends: true,
    cell: ({ kinds }) => Object.assign(make("span", "", kinds.length), { title: kinds.map(kindName).join(", ") }),
  },
};

// In the URL it is a column's key, after a minus for the other way.
function sorting() {
  const given = place().sort ?? "";
  const key = given.replace(/^-/, "");
  return Object.hasOwn(TASK_COLUMNS, key) ? { key, isReversed: key !== given } : { key: "state", isReversed: false };
}

function sortedTasks(run) {
  const { key, isReversed } = sorting();
  const { order } = TASK_COLUMNS[key];
  return healthOfTasks(run).toSorted((a, b) => compare(order(a), order(b)) * (isReversed ? -1 : 1));
}

// Of many tasks, those that the reader has picked, or else the first of the table. Their order gives their colours.
function drawnTasks() {
  const all = inAnyRun(tasksOf);
  if (all.length <= MOST_DRAWN) return all;
  const picked = (place().tasks?.split(",") ?? []).filter((task) => all.includes(task));
  const inOrder = new Set([chosen, ...runs].flatMap(sortedTasks).map(({ task }) => task));
  const drawn = (picked.length ? picked : [...inOrder]).slice(0, MOST_DRAWN);
  return all.filter((task) => drawn.includes(task));
}

// A mix names a set TASK/SET. Of many tasks, only the drawn ones have their sets shown.
function drawnSets() {
  const drawn = drawnTasks();
  const hasAll = inAnyRun(tasksOf).length <= MOST_DRAWN;
  return inAnyRun(evaluationSets).filter((set) => hasAll || !set.includes("/") || drawn.includes(set.split("/")[0]));
}

function drawSwitch(task, drawn) {
  const isDrawn = drawn.includes(task);
  const tasks = isDrawn ? drawn.filter((other) => other !== task) : [task, ...drawn.slice(0, MOST_DRAWN - 1)];
  const mark = isDrawn ? dot(`--c${drawn.indexOf(task)}`) : make("span", "dot hollow");
  const element = button("link switch", mark, () => go({ tasks: tasks.join(",") || null }));
  return focusable(`draw ${task}`, Object.assign(element, { ariaLabel: `Draw ${task}`, ariaPressed: isDrawn }));
}

function headOfTasks() {
  const sorted = sorting();
  const heads = Object.entries(TASK_COLUMNS).map(([key, { title, descends = false }]) => {
    const isSorted = key === sorted.key;
    const sort = isSorted && !sorted.isReversed ? `-${key}` : key;
    const head = make("th", "", button("link", title, () => go({ sort, tasks: null })));
    if (isSorted) head.ariaSort = descends === sorted.isReversed ? "ascending" : "descending";
    return head;
  });
  return Object.assign(make("tr", "", heads), { key: "/heads" });
}

function verdictOn(tasks) {
  const sick = tasks.filter((health) => health.isSick).map(({ task }) => task);
  const learning = tasks.filter(({ state }) => state === "learning");
  if (!sick.length) return `${learning.length} of ${tasks.length} clearly learning`;
  const names = sick.length > 3 ? [...sick.slice(0, 3), "…"] : sick;
  return `${sick.length} of ${tasks.length} not doing well: ${names.join(", ")}`;
}

function showTasks(run) {
  byId("tasks").hidden = !isMix(run);
  if (!isMix(run)) return;
  const tasks = sortedTasks(run);
  const drawn = drawnTasks();
  const hasMany = inAnyRun(tasksOf).length > MOST_DRAWN;
  const showsAll = !hasMany || place().all_tasks;
  const row = (health) => {
    const cells = Object.values(TASK_COLUMNS).map(({ cell }) => make("td", "", cell(health)));
    const colour = runs.length === 1 && dot(`--c${drawn.indexOf(health.task)}`);
    cells[0].prepend(hasMany ? drawSwitch(health.task, drawn) : colour || "");
    return Object.assign(make("tr", "", cells), { key: health.task });
  };
  const listed = tasks.filter(({ task }, index) => showsAll || index < MOST_DRAWN || drawn.includes(task));
  fill(byId("tasks-note"), verdictOn(healthOfTasks(run)));
  const more = showsAll ? "List fewer" : `List all ${tasks.length} tasks`;
  fill(
    byId("tasks-table"),
    make("table", "", headOfTasks(), listed.map(row)),
  );
  fill(byId("tasks-more"), hasMany && button("link", more, () => go({ all_tasks: showsAll ? null : "yes" })));
}
