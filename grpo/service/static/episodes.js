// The episode browser. It never changes under the reader: newer steps wait behind a button.

const PAGE = 4; // groups

const browser = { find: null, next: null, search: 0, shownAt: 0, step: 0 };

function wantedGroups() {
  const given = [...new FormData(byId("filters"))].filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([key, value]) => [key, key === "fate" ? value : Number(value)]));
}

function filterGroups(wanted) {
  byId("filters").reset();
  for (const [key, value] of Object.entries(wanted)) byId("filters").elements[key].value = value;
  byId("episodes").scrollIntoView();
  searchAnew();
}

function searchAnew() {
  if (!byId("filters").reportValidity()) return;
  browser.shownAt = browser.step;
  browser.next = {};
  noteStep(browser.step);
  searchOn(true);
}

function noteStep(step) {
  const first = step > 0 && browser.shownAt === 0;
  browser.step = step;
  if (first) return searchAnew();
  byId("newest").hidden = step <= browser.shownAt || "step" in wantedGroups();
  fill(byId("newest"), `Show the newest, step ${number(step)}`);
}

// The server looks for a moment at a time, so a rare episode takes many requests.
async function searchOn(anew) {
  const search = ++browser.search,
    wanted = wantedGroups(),
    list = byId("groups");
  byId("more").hidden = true;
  if (anew) {
    list.style.minHeight = `${Math.min(list.offsetHeight, innerHeight)}px`; // or the page would jump
    list.replaceChildren();
  }
  try {
    for (let found = 0; found < PAGE && browser.next;) {
      fill(byId("search"), `Searching step ${number(browser.next.step ?? wanted.step ?? browser.step)}…`);
      const page = await browser.find({ ...wanted, ...browser.next, limit: PAGE - found });
      if (search !== browser.search) return;
      list.append(...page.groups.map(groupCard));
      found += page.groups.length;
      browser.next = page.next;
    }
    fill(byId("search"), !browser.next && (list.children.length ? "There are no older ones." : "No episode matches."));
  } catch (error) {
    fill(byId("search"), `The search failed: ${error.message}`);
  }
  list.style.minHeight = "";
  byId("more").hidden = !browser.next;
}

// What /api/episodes does, on the groups that a report holds.
function findAmong(groups, { step = Infinity, offset = 0, limit, fate, prompt_id, min_reward, max_reward }) {
  const passes = (episode) =>
    (fate == null || episode.fate === fate) &&
    (min_reward == null || (episode.reward ?? NaN) >= min_reward) &&
    (max_reward == null || (episode.reward ?? NaN) <= max_reward);
  const found = groups.filter(
    (group) => group.step <= step && (prompt_id ?? group.prompt_id) === group.prompt_id && group.episodes.some(passes),
  );
  const marked = (group) => ({
    ...group,
    episodes: group.episodes.map((episode) => ({ ...episode, matches: passes(episode) })),
  });
  return {
    groups: found.slice(offset, offset + limit).map(marked),
    next: offset + limit < found.length ? { offset: offset + limit } : null,
  };
}

function groupCard(group) {
  const { step, task, prompt_id, epoch, policy_version } = group;
  const bestFirst = group.episodes.toSorted(
    (a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE),
  );
  const heading = make(
    "div",
    "line",
    make("h3", "", `Step ${number(step)}`),
    task !== "train" && make("span", "badge", task),
    make("span", "dim", `prompt ${prompt_id} · epoch ${epoch} · staleness ${step - 1 - policy_version}`),
    button("link", "This prompt across epochs", () => filterGroups({ prompt_id })),
  );
  const prompt = typeof group.prompt === "string" ? [{ role: "prompt", content: group.prompt }] : group.prompt;
  return make(
    "article",
    "card group",
    heading,
    make("div", "prompt", textOf(prompt)),
    make("div", "completions", bestFirst.map(episodeCard)),
  );
}

function episodeCard(episode) {
  const { reward, advantage, fate } = episode,
    parts = Object.entries(episode.rewards);
  const explained = parts.length > 1 || parts[0]?.[1] !== reward ? parts : [];
  return make(
    "div",
    `episode ${advantage > 0 ? "good" : advantage < 0 ? "bad" : ""} ${episode.matches ? "" : "unmatched"}`,
    make(
      "div",
      "line",
      make("span", "dim", "reward"),
      make("b", "", number(reward)),
      make("span", "advantage", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
    ),
    make(
      "div",
      "line dim",
      make("span", "fate", dot(FATES[fate] ?? "--grey"), fate),
      episode.finish_reason === "length" && make("span", "badge warn", "cut"),
      explained.map(([name, value]) => make("span", "", `${name} ${number(value)}`)),
    ),
    textOf(episode.turns ?? episode.completion),
    episode.transcript && callsOf(episode.transcript),
    episode.extra &&
      make("details", "", make("summary", "dim", "The rewards' notes"), textOf(JSON.stringify(episode.extra, null, 1))),
  );
}

// An agent's last conversation is shown above this, and may lack what it has rewritten or asked on the side.
function callsOf(transcript) {
  const callOf = ({ continues, kept, messages }, index) => [
    make(
      "div",
      "line dim",
      `Call ${index + 1} ${continues === null ? "starts a sample" : `continues call ${continues + 1}`}`,
      kept > 0 && `, after the first ${kept} messages of call ${index}`,
    ),
    textOf(messages),
  ];
  return make("details", "", make("summary", "dim", `The agent's calls (${transcript.length})`), transcript.flatMap(callOf));
}

function textOf(content) {
  return make("div", "text", Array.isArray(content) ? content.map(turnOf) : content || make("i", "dim", "empty"));
}

function turnOf({ role, content, ...others }) {
  const rest = Object.keys(others).length > 0 && make("div", "dim", JSON.stringify(others));
  const text = content == null || typeof content === "string" ? content : JSON.stringify(content);
  return make("div", `turn ${role === "assistant" ? "own" : ""}`, make("div", "role", role), text, rest);
}

function startBrowser() {
  const form = byId("filters");
  form.elements.fate.append(...Object.keys(FATES).map((fate) => make("option", "", fate)));
  form.onchange = byId("newest").onclick = searchAnew;
  form.onsubmit = (event) => event.preventDefault();
  byId("clear").onclick = () => filterGroups({});
  byId("more").onclick = () => searchOn(false);
  fill(byId("search"), "They come with the first step.");
}
