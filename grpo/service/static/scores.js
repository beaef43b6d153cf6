// The evaluations: each set's score at the best step and at the last, beside the controls that the run has measured.

const CONTROLS = {
  commonest: "The commonest answer",
  untouched: "Untouched",
  lenient: "Untouched, read leniently",
  warmed: "After the warm start",
};

function withError(score) {
  if (!score) return "–";
  return [number(score.value), score.error != null && ` ${plusMinus(score.error)}`];
}

// A resume says its step before it has chosen the best of those that are left.
const bestStep = ({ status }) => (status.best_step <= status.step ? status.best_step : null);

function showScores(run) {
  const sets = drawnSets();
  const scores = run.scores.filter(({ set }) => sets.includes(set));
  byId("scores").hidden = !scores.length;
  const controls = Object.entries(CONTROLS).filter(([key]) => scores.some((score) => score[key]));
  const best = bestStep(run);
  const lastSteps = new Set(scores.map((score) => score.last_step));
  const hasFinal = scores.some((score) => score.final);
  const control = (score) => score && Object.assign(make("span", "", withError(score)), { title: score.title });
  const lead = (score, set, step) => score && leadTo(withError(score), { set, step, first_step: step });
  const row = (score) => {
    const { set, prompts, scored_by, last_step } = score;
    const how = [prompts && `${number(prompts)} prompts`, `by ${scored_by.join(" and ") || "the reward"}`];
    const cells = [
      [make("b", "", set), " ", make("span", "dim", how.filter(Boolean).join(", "))],
      ...controls.map(([key]) => control(score[key]) ?? "–"),
    ];
    if (best) cells.push(lead(score.best, set, best) ?? "–");
    if (hasFinal) cells.push(lead(score.final, set, last_step) ?? "–");
    return cells;
  };
  const heads = ["Set", ...controls.map(([, title]) => title)];
  if (best) heads.push(`Best step, ${number(best)}`);
  if (hasFinal) heads.push(lastSteps.size > 1 ? "Latest" : `Latest, step ${number([...lastSteps][0])}`);
  const remark = ({ set, remarks }) =>
    remarks.length > 0 && make("p", "dim", scores.length > 1 && `${set}: `, remarks.join(" "));
  const title = runs.length > 1 ? `Scores of ${run.name}` : "Scores";
  const left = run.scores.length - scores.length;
  const note = `With standard errors.${left ? ` The ${left} sets of tasks that are not drawn are left out.` : ""}`;
  fill(
    byId("scores"),
    make("div", "line", make("h3", "", title), make("span", "legend", note)),
    table(heads, scores.map(row), "stacking"),
    scores.map(remark),
  );
}
