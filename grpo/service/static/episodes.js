// The episode browser. Newer steps wait behind a button, so it changes under the reader only if steps are taken back.

const MOST_SORTED = 100; // groups, which is the server's limit
const UNFINISHED = "?"; // in the menu of sources, where a set has "/" before its name

const browser = { found: { groups: [] }, search: 0, shownFor: null, past: null, shownAt: 0, isBroken: false };
const filters = () => [...byId("filters").elements].filter((field) => field.name);
const noFilters = () =>
  Object.fromEntries(["set", "unfinished", ...filters().map((f) => f.name)].map((key) => [key, null]));

function readEpisodes(wanted, run = chosen) {
  go({ ...noFilters(), ...wanted, run: runs.length > 1 ? run.name : null });
  toEpisodes();
}

function toEpisodes() {
  byId("episodes").scrollIntoView();
  byId("episodes").focus({ preventScroll: true });
}

function wantedGroups() {
  const given = filters().filter((field) => (field.type === "checkbox" ? field.checked : field.value));
  const entries = given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
  const source = byId("source").value;
  if (source) entries.push(source === UNFINISHED ? ["unfinished", true] : ["set", source.slice(1)]);
  return Object.fromEntries(entries);
}

function showMenus(run, { set, unfinished, task }) {
  const option = (value, label = value) => Object.assign(make("option", "", label), { value, key: value });
  const sets = new Set([...evaluationSets(run), set].filter(Boolean)),
    tasks = new Set([...tasksOf(run), task].filter(Boolean));
  fill(
    byId("source"),
    option("", "training"),
    [...sets].map((name) => option(`/${name}`, `evaluation: ${name}`)),
    (run.has_unfinished || unfinished) && option(UNFINISHED, "dropped after the last step"),
  );
  const { elements } = byId("filters");
  fill(
    elements.task,
    option("", "any"),
    [...tasks].map((name) => option(name)),
  );
  elements.task.parentNode.hidden = tasks.size < 2 && !task;
}

function noteOf(run) {
  if (run.all_groups) return `All groups of ${run.name}.`;
  if (run.images)
    return `This report holds ${number(run.groups.length)} groups of ${run.name}. grpo dashboard has all.`;
  if (isOwnPage(run) && !run.status.alive) return `The run has ended. To search them all: grpo dashboard ${run.folder}`;
  return runs.length > 1 ? `Of ${run.name}.` : "A group's completions side by side.";
}

function showEpisodes(run) {
  const inUrl = place(),
    { step, eval_step } = run.status;
  const shownFor = JSON.stringify([run.name, Object.keys(noFilters()).map((key) => inUrl[key])]);
  const newest = (inUrl.set ? eval_step : step) ?? 0;
  showMenus(run, inUrl);
  fill(byId("episodes-note"), noteOf(run));
  fill(byId("task-warnings"), warningsOfTheTask(run, inUrl.task));
  // After a resume or a rollback, a step may have other episodes than it had, or none.
  const past = JSON.stringify([run.name, run.edition, run.status.start_id, run.status.rollbacks.length]);
  const isOutdated = past !== browser.past;
  browser.past = past;
  if (isOutdated) {
    browser.found = { groups: [] };
    showGroups([], run, {});
  }
  const isNew = shownFor !== browser.shownFor;
  // A link with a filter is about the episodes, which are below charts that are yet to be drawn.
  if (browser.search === 0 && Object.keys(noFilters()).some((key) => key in inUrl)) {
    requestAnimationFrame(() => setTimeout(toEpisodes));
  }
  if (isNew) {
    byId("source").value = inUrl.unfinished ? UNFINISHED : inUrl.set ? `/${inUrl.set}` : "";
    for (const field of filters()) {
      if (field.type === "checkbox") field.checked = field.value === inUrl[field.name];
      else if (field.value !== (inUrl[field.name] ?? "")) field.value = inUrl[field.name] ?? "";
    }
  }
  const isBack = browser.isBroken && !run.lost && run.heard > browser.isBroken;
  if (isNew || isOutdated || isBack || (newest && !browser.shownAt && !browser.found.groups.length)) {
    Object.assign(browser, { shownFor, shownAt: newest });
    search(true);
  }
  byId("newest").hidden = newest === browser.shownAt || "step" in inUrl || !(isLive(run) || !isOwnPage(run));
  fill(byId("newest"), `Show the newest, step ${number(newest)}`);
}

// What is on the page stays until there is something to take its place.
async function search(anew) {
  const [id, run, wanted] = [++browser.search, chosen, wantedGroups()];
  const page = "prompt_id" in wanted ? 50 : wanted.order ? 10 : 4;
  const count = page + (anew ? 0 : browser.found.groups.length);
  const start = anew || wanted.order ? { groups: [], next: {} } : browser.found;
  browser.isBroken = false;
  fill(byId("search-trouble"));
  fill(byId("search"), "Searching…");
  byId("groups").ariaBusy = true;
  try {
    for await (const found of searching(run, wanted, count, start)) {
      if (id !== browser.search) return;
      fill(byId("search"), `Searching step ${number(found.next?.step)}…`);
      if (anew || !wanted.order || !found.next) showGroups((browser.found = found).groups, run, wanted);
    }
    const { groups, next } = browser.found;
    const hasMore = wanted.order ? groups.length === count && count + page <= MOST_SORTED : next;
    const none = run.status.step ? "No episode matches." : "They come with the first step.";
    fill(byId("search"), !hasMore && (groups.length ? `That is all ${number(groups.length)}.` : none));
    if (!hasMore && document.activeElement === byId("more")) byId("search").focus({ preventScroll: true });
    byId("more").hidden = !hasMore;
  } catch (error) {
    if (id !== browser.search) return;
    browser.isBroken = !(error instanceof Refused) && new Date(); // then it tries again once the server is back
    fill(
      byId("search-trouble"),
      notice("warn", "The search failed, so these are the last one's episodes.", error.message),
    );
    fill(byId("search"));
    byId("more").hidden ||= anew;
  }
  byId("groups").ariaBusy = false;
}

function showGroups(groups, run, wanted) {
  const reading = { run, search: wanted.text };
  for (const group of groups) group.card ??= groupCard(group, wanted.order, reading);
  arrange(
    byId("groups"),
    groups.map((group) => group.card),
  );
  const isOnePrompt = "prompt_id" in wanted && new Set(groups.map((group) => group.task)).size === 1;
  fill(byId("answers"), isOnePrompt && answersOf(groups));
}

// One prompt over the run, a row for each time that it came.
function answersOf(groups) {
  const ending = (text) => (text.length > 160 ? `…${text.slice(-160)}` : text || "(empty)");
  const row = ({ step, episodes, card }) => {
    const answers = tally(episodes.map((episode) => episode.completion.trim()));
    const answer = ([text, count]) => make("div", "answer", make("span", "dim", `${count}× `), ending(text));
    return [
      button("link", number(step), () => card.focus()),
      number(mean(episodes.map((episode) => episode.reward))),
      [answers.slice(0, 2).map(answer), answers.length > 2 && make("div", "dim", `and ${answers.length - 2} more`)],
    ];
  };
  const rows = groups.toSorted((a, b) => a.step - b.step).map(row);
  return make(
    "div",
    "card",
    table(["Step", "Mean reward", `Commonest answers to prompt ${groups[0].prompt_id}`], rows),
  );
}

function startBrowser() {
  const form = byId("filters");
  const apply = (how) => form.reportValidity() && go({ ...noFilters(), ...wantedGroups() }, how);
  let typing;
  const label = (fate) => (fate === "trained" ? fate : `dropped: ${fate}`);
  form.elements.fate.append(...Object.keys(FATES).map((fate) => new Option(label(fate), fate)));
  form.onchange = () => apply();
  form.elements.text.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => apply(place().text && "replaceState"), 400);
  };
  form.onsubmit = (event) => event.preventDefault();
  byId("skip").onclick = toEpisodes;
  byId("clear").onclick = () => go(noFilters());
  byId("more").onclick = () => byId("groups").ariaBusy === "true" || search(false);
  byId("newest").onclick = () => {
    browser.shownFor = null;
    byId("episodes").focus({ preventScroll: true });
    show();
  };
}
