// The card of one group: its question, and its episodes side by side, each with what became of it and why.

const WHY_DROPPED = {
  flat: "Not trained on: all rewards of its group were equal.",
  truncated: "Not trained on: rollout.truncated leaves out cut episodes, or their groups.",
  stale: "Not trained on: its weights were older than rollout.max_staleness allows.",
};

const asMessages = (prompt) => (typeof prompt === "string" ? [{ role: "prompt", content: prompt }] : (prompt ?? []));

// An agent writes its own messages, and the row may have none. So its question is what it sent in its first call.
const openingOf = (episode) => episode.transcript?.[0].messages.slice(0, -1) ?? episode.prompt;

// Returns the question that stands for the group, and the row's prompt if the question does not have that.
function questionOf(group, episodes) {
  const ofTheRow = asMessages(group.prompt);
  const asked = episodes.find((episode) => episode.transcript);
  if (!asked) return { question: ofTheRow };
  const question = openingOf(asked);
  const said = textsOf(question).join("\n");
  const isInIt = textsOf(ofTheRow).every((text) => said.includes(text.trim()));
  return { question, row: !isInIt && ofTheRow.map((message) => ({ ...message, role: "the row's prompt" })) };
}

function groupCard(group, order, reading) {
  const { step, set, unfinished, task, prompt_id, group_id, epoch, policy_version } = group;
  const way = order === "worst" ? 1 : -1;
  const sorted = group.episodes.toSorted((a, b) => way * ((a.reward ?? WORST) - (b.reward ?? WORST)));
  const age = unfinished ? "" : ` · staleness ${Math.max(step - 1 - policy_version, 0)}`;
  const ofPrompt = { prompt_id, set, task: task === "train" && !isMix(reading.run) ? null : task };
  const heading = make(
    "div",
    "line",
    make("h3", "", unfinished ? "After the last step" : `Step ${number(step)}`),
    set ? make("span", "badge info", `evaluation: ${set}`) : task !== "train" && make("span", "badge task", task),
    group.flat && !set && make("span", "badge warn", "flat group"),
    make("span", "dim", `prompt ${prompt_id}`, !set && ` · epoch ${epoch}${age} · group ${group_id}`),
    button("link", "This prompt over the run", () => readEpisodes(ofPrompt)),
  );
  const { question, row } = questionOf(group, sorted);
  const cards = sorted.map((episode) => episodeCard(episode, question, !set, reading));
  const card = make(
    "article",
    "card group",
    heading,
    promptOf(question, reading),
    row && promptOf(row, reading),
    make("div", "completions", cards),
  );
  return Object.assign(card, { tabIndex: -1 });
}

// An error's first line says what failed, and a traceback ends with why. The frames between them are folded.
function errorOf(error, reading) {
  const lines = error.split("\n");
  const lastFrame = lines.findLastIndex((line) => /^\s+File ".*", line \d+/.test(line));
  const exception = lines.findIndex((line, index) => index > lastFrame && /^\S/.test(line));
  if (lastFrame < 0 || exception < 0) return make("div", "cause", highlighted(error, reading));
  const cause = [lines[0], ...lines.slice(exception)].join("\n");
  const traceback = make("details", "", make("summary", "dim", "The traceback"), textOf(error, reading));
  return [make("div", "cause", highlighted(cause, reading)), traceback];
}

// Returns nothing for an episode that has not failed.
function whyItFailed(episode, inTraining, reading) {
  const { error, fate, reward, rewards, penalized } = episode;
  const penalty = penalized && make("div", "dim", "So it got the lowest reward of its group, or 0 if that is lower.");
  if (error) return [errorOf(error, reading), penalty];
  const isUnscored = inTraining ? fate === "failed" : reward == null && Object.keys(rewards).length > 0;
  if (!isUnscored) return null;
  const silent = Object.keys(rewards).filter((name) => rewards[name] == null);
  const cause = silent.length ? `${silent.join(" and ")} gave None for it` : "no reward with a weight scored it";
  return make("div", "cause", `It has no reward: ${cause}.`);
}

function episodeCard(episode, question, inTraining, reading) {
  const { reward, advantage, fate, extra, cut_by } = episode;
  const parts = Object.entries(episode.rewards);
  const explained = parts.length > 1 || parts[0]?.[1] !== reward ? parts : [];
  const opening = asMessages(openingOf(episode) ?? question);
  const failure = whyItFailed(episode, inTraining, reading);
  const figures = make(
    "div",
    "line",
    make("span", "dim", "reward"),
    make("b", "", number(reward)),
    inTraining && make("span", "advantage", `advantage ${signed(advantage)}`),
  );
  const title = WHY_DROPPED[fate] ?? "";
  const facts = make(
    "div",
    "line dim",
    fate && Object.assign(make("span", "fate", dot(FATES[fate] ?? "--grey"), fate), { title }),
    episode.finish_reason === "length" && make("span", "badge warn", "cut", cut_by && ` by ${cut_by}`),
    episode.penalized && make("span", "badge bad", "penalised"),
    explained.map(([name, value]) => make("span", "", `${name} ${number(value)}`)),
  );
  const notes = extra && textOf(JSON.stringify(extra, null, 1), reading);
  return make(
    "div",
    `episode ${advantage > 0 ? "good" : advantage < 0 ? "bad" : ""} ${episode.matches ? "" : "unmatched"}`,
    figures,
    facts,
    failure && make("div", "alert bad", failure),
    JSON.stringify(opening) !== JSON.stringify(question) && promptOf(opening, reading),
    textOf(episode.turns ?? episode.completion, reading),
    episode.transcript && callsOf(episode.transcript, reading),
    notes && make("details", "", make("summary", "dim", "The rewards' notes"), notes),
  );
}
