// What is wrong with a run: its failure, its warnings with each kind once, and what it has logged.

const TASKS_IN_A_LINE = 4; // the others are named when the warning is opened
const TASKS_IN_FULL = 8; // of more, an opened warning has only the names
const RECENT_MS = 15 * 60e3;

// The episodes that show a kind of warning, where a filter can find them.
const EVIDENCE = {
  flat_groups: { flat: true },
  mastered: { flat: true },
  errors: { penalized: true },
  truncation: { finish_reason: "length" },
};

const kindName = (kind) => kind.replaceAll("_", " ");
const warningsByKind = (run) => [...Map.groupBy(run.status.warnings, (warning) => warning.kind)];
const skippedSteps = ({ training }) => training.steps.filter((_, index) => training.series.skipped?.[index]);

function leadTo(label, wanted, run = chosen) {
  return focusable(
    JSON.stringify([label, wanted, run.name]),
    button("link", label, () => readEpisodes(wanted, run)),
  );
}

// Each is a label and a filter.
function links(...leads) {
  const buttons = leads.filter(Boolean).map(([label, wanted]) => leadTo(label, wanted));
  return buttons.length > 0 && make("div", "line", buttons);
}

function failureOf(run) {
  const { error, step } = run.status;
  return notice(
    "bad",
    `The run failed in its part "${error.task}".`,
    make("div", "message", error.message),
    links(
      run.has_unfinished && ["Read the episodes that were dropped after the last step", { unfinished: true }],
      total(run.training, "fates/failed") > 0 && ["Read the failed episodes", { fate: "failed" }],
      step > 0 && ["Read the last step's episodes", { step }],
    ),
  );
}

// What has become of the run as a whole.
function endingOf(run) {
  const { status } = run;
  const reason = status.stop_reason === "steps" ? null : status.stop_reason;
  const meaning = { mastered: "Nearly every group gets the best reward." }[reason];
  return [
    status.error && failureOf(run),
    status.state === "killed" &&
      notice("bad", "Killed.", `It has given no sign of life since ${timeOfDay(status.updated)}.`),
    status.healthy === false &&
      !status.error &&
      notice("bad", "Slow or stalled.", `It has made no progress for ${duration(status.quiet_seconds)}.`),
    reason &&
      notice("info", `Ended by: ${reason}.`, meaning ?? (status.state === "stopped" && "The same command resumes it.")),
  ];
}

function sinceOf({ step, time }) {
  return step != null && make("span", "since dim", `since step ${number(step)}`, time && `, ${timeOfDay(time)}`);
}

// The groups that showed a warning best when it began.
function examplesOf({ episodes }) {
  const lead = ({ step, group_id }) => [
    `Read group ${group_id} of step ${number(step)}`,
    { step, first_step: step, group_id },
  ];
  return links(...episodes.map(lead));
}

function inFull(warning) {
  return make("div", "case", make("div", "", warning.message, " ", sinceOf(warning)), examplesOf(warning));
}

// A line that names the tasks, over the first message. Opened, it has each task's own message and groups.
function kindOfWarning(run, kind, warnings) {
  const byStep = warnings.toSorted((a, b) => a.step - b.step);
  const ofTasks = isMix(run) ? byStep.filter((warning) => warning.task) : [];
  const first = ofTasks[0] ?? byStep[0];
  const others = byStep.filter((warning) => warning !== first);
  const taskLead = ({ task }) => leadTo(task, { task, ...EVIDENCE[kind] });
  const unnamed = ofTasks.slice(TASKS_IN_A_LINE);
  const heading = make(
    "div",
    "line",
    make("b", "", `Warning: ${kindName(kind)}`),
    ofTasks.length > 0 && make("span", "dim", ofTasks.length > TASKS_IN_A_LINE ? `in ${ofTasks.length} tasks:` : "in"),
    ofTasks.slice(0, TASKS_IN_A_LINE).map(taskLead),
    unnamed.length > 0 && make("span", "dim", "…"),
    !ofTasks.length && kind in EVIDENCE && leadTo("Read these episodes", EVIDENCE[kind]),
    sinceOf(byStep[0]),
  );
  const details = make(
    "details",
    "",
    make("summary", "", first.message),
    examplesOf(first),
    unnamed.length > 0 && make("div", "line", make("span", "dim", "Also in"), unnamed.map(taskLead)),
    others.length < TASKS_IN_FULL && others.map(inFull),
  );
  return Object.assign(make("div", "alert warn brief", heading, details), { key: kind });
}

function logOf({ status }) {
  const logged = status.recent_warnings.toReversed();
  if (!logged.length) return null;
  const [newest] = logged;
  const isRecent = status.alive && new Date(status.updated) - new Date(newest.time) < RECENT_MS;
  const entry = ({ time, message }) =>
    make("div", "case", make("div", "dim", timeOfDay(time)), make("div", "message", message));
  const summary = make("summary", "", make("b", "", "In the log:"), newest.message.split("\n")[0]);
  const details = make("details", "", summary, logged.map(entry));
  return Object.assign(make("div", `alert brief ${isRecent ? "warn" : ""}`, details), { key: "log" });
}

function alertsOf(run) {
  const skipped = skippedSteps(run).slice(-5);
  const near = run.training.width > 1 ? "near " : "";
  const rollback = ({ from_step, to_step, lr }) =>
    notice(
      "info",
      `Rolled back from step ${number(from_step)} to step ${number(to_step)}.`,
      `The learning rate became ${number(lr)}.`,
    );
  return [
    warningsByKind(run).map(([kind, warnings]) => kindOfWarning(run, kind, warnings)),
    run.status.rollbacks.map(rollback),
    skipped.length > 0 &&
      notice(
        "info",
        "Skipped, as the gradient was not finite:",
        links(...skipped.map((step) => [`${near}step ${number(step)}`, { step }])),
      ),
    logOf(run),
  ];
}

function showWarnings(run) {
  const kinds = warningsByKind(run).map(([kind]) => kindName(kind));
  fill(byId("ending"), endingOf(run));
  fill(byId("alerts"), alertsOf(run));
  fill(byId("warnings-note"), kinds.join(", ") || "none, but there are notes");
  byId("warnings").className = kinds.length ? "warn" : "";
  byId("warnings").hidden = !byId("alerts").hasChildNodes();
}

// Above one task's episodes, all that is known to be wrong with it.
function warningsOfTheTask(run, task) {
  const own = run.status.warnings.filter((warning) => task && warning.task === task);
  return own.map((warning) => notice("warn", `Warning: ${kindName(warning.kind)}`, inFull(warning)));
}
