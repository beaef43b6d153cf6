// The pipeline: where the groups are, where the time and the tokens went, and what holds the run up.

// As monitor/timing.py has it at a run's end, but over any range of steps. Each is [label, colour, seconds, cure].
function timeOf({ training, settings }, range) {
  const sum = (name) => total(training, name, range);
  // With no staleness the learner's wait for episodes begins with a wait for its own weights.
  const waits = training.series.wait_seconds ?? [];
  const own = waits.map((wait, index) => Math.min(wait, training.series.sync_seconds?.[index] ?? 0));
  const sync = total({ ...training, series: { own } }, "own", range),
    waiting = sum("wait_seconds") - sync;
  const stages = ["generation", "agent", "environment", "reward"];
  const inAllStages = stages.reduce((seconds, stage) => seconds + sum(`${stage}_seconds`), 0);
  const waitingFor = (stage) => (waiting * sum(`${stage}_seconds`)) / inAllStages || 0;
  let generation = "Sample with vLLM on a GPU, and raise generator.replicas or rollout.max_staleness.";
  if (settings["rollout.max_staleness"] === 0) generation = "Raise rollout.max_staleness.";
  if (sum("trained_tokens") < sum("sampled_tokens") / 2) {
    generation = "Most sampled tokens were dropped: see rollout.drop_flat_groups and rollout.truncated.";
  }
  const learner = sum("backward_seconds") + sum("update_seconds");
  return [
    ["the learner", "--c0", learner, "Raise learner.micro_batch_tokens, or try learner.compile=true."],
    ["generation", "--c1", waitingFor("generation"), generation],
    ["the agent", "--c5", waitingFor("agent"), "Make it faster, or raise agent.workers or rollout.max_staleness."],
    [
      "the environment",
      "--c6",
      waitingFor("environment"),
      "Make it faster or async, or raise environment.workers or rollout.max_staleness.",
    ],
    ["rewards", "--c4", waitingFor("reward"), "Raise the slow reward's `workers`, or rollout.max_staleness."],
    ["syncing", "--c3", sum("sync_wait_seconds") + sync, "Raise learner.groups_per_step, for fewer and larger steps."],
    ["writing", "--c7", sum("write_wait_seconds"), "Raise checkpoint.every, or put run.dir on a faster disk."],
    ["evaluation", "--c2", sum("eval_seconds"), "Raise eval.every, or give a set a `limit`."],
    ["paused", "--grey", sum("pause_seconds")],
  ];
}

function showPipeline(run, range) {
  const stages = Object.entries(isLive(run) ? (run.status.pipeline ?? {}) : {});
  const stage = ([name, count]) => make("div", "figure dim", make("b", "", count), make("div", "", name));
  const time = timeOf(run, range);
  const [worst, , seconds, cure] = time.filter((part) => part[3]).reduce((a, b) => (b[2] > a[2] ? b : a));
  const tokensOf = (fate) => total(run.training, `tokens_by_fate/${fate}`, range);
  const tokens = Object.entries(FATES).map(([fate, colour]) => [fate, colour, tokensOf(fate)]);
  const steps = range ? `steps ${number(range[0])} to ${number(range[1])}` : "all steps";
  fill(byId("pipeline-note"), `Shares are of ${steps} of ${run.name}.`);
  fill(byId("bottleneck"), seconds > 0 && notice("info", `The bottleneck is ${worst}.`, cure));
  fill(
    byId("pipeline"),
    stages.length > 0 &&
      make("div", "card", make("h3", "", "Groups right now"), make("div", "stages", stages.map(stage))),
    shares("Where the time went", time, duration),
    shares("Where the sampled tokens went", tokens, (count) => `${number(count)} tokens`),
  );
}

function shares(title, parts, describe) {
  const all = parts.reduce((sum, part) => sum + part[2], 0);
  const shown = parts.filter((part) => part[2] / all >= 0.0005);
  const pieces = shown.map(([label, colour, amount]) => {
    const piece = Object.assign(make("span"), { title: `${label}: ${describe(amount)}` });
    Object.assign(piece.style, { flexGrow: (1000 * amount) / all, background: `var(${colour})` });
    return piece;
  });
  const legend = shown.map(([label, colour, amount]) =>
    make("span", "", dot(colour), `${label} `, make("b", "", percent(amount / all))),
  );
  const heading = make(
    "div",
    "line",
    make("h3", "", title),
    make("span", "legend", all ? describe(all) : "nothing yet"),
  );
  return make("div", "card", heading, make("div", "bar", pieces), make("div", "legend", legend));
}
