// Starts the page: as a report on the runs inside it, or else as the dashboard of those that its server has.

const RETRY_MS = 2000;
const NARROW = matchMedia("(max-width: 560px)");
const UNDER_WAY = { pause: "Pausing…", checkpoint: "Saving…", eval: "Evaluating…", stop: "Stopping…" };

let runs = JSON.parse(byId("runs").textContent) ?? [],
  chosen,
  drawing;

// Shows the runs as the URL says to.
function show() {
  chosen = runs.find((run) => run.name === place().run) ?? runs[0];
  if (!chosen) return;
  document.querySelector("main").hidden = false;
  showCommands(chosen);
  showOverview(chosen);
  showWarnings(chosen);
  showTasks(chosen);
  showScores(chosen);
  showComparison();
  showEpisodes(chosen);
  // Later, so that the next request is out first: it is how the page hears of the run's end.
  cancelAnimationFrame(drawing);
  drawing = requestAnimationFrame(() => {
    showCharts();
    showPipeline(chosen, zoomed());
  });
}

async function command(name) {
  if (name === "stop" && !confirm("Save and stop this run?")) return;
  if (!sessionStorage.token && !(await askForToken())) return;
  try {
    chosen.status = await request(`api/${name}`, {}, "POST");
    show();
  } catch (error) {
    alert(`The run did not take that: ${error.message}`);
  }
}

// A button that is hidden or disabled loses the focus, so Pause turns into Resume, and a busy one only looks disabled.
function showCommands(run) {
  const { state, pending } = run.status;
  const of = (name, label) => {
    const isBusy = pending.includes(name) || pending.includes("stop");
    const text = pending.includes(name) ? UNDER_WAY[name] : label;
    const element = button(name === "stop" ? "danger" : "", text, () => isBusy || command(name));
    return Object.assign(element, { ariaDisabled: isBusy });
  };
  fill(
    byId("commands"),
    isOwnPage(run) &&
      isLive(run) && [
        state === "paused" ? of("resume", "Resume") : of("pause", "Pause"),
        of("checkpoint", "Save"),
        run.can_evaluate && of("eval", "Evaluate"),
        of("stop", "Stop"),
        pending.includes("pause") && of("resume", "Don't pause"),
      ],
    !isOwnPage(run) &&
      isLive(run) &&
      /^http:/.test(run.link) &&
      Object.assign(make("a", "", "The run's own page, with its buttons"), { href: run.link }),
  );
}

function troubleOf(run, error) {
  const since = run ? `No news of ${run.name} since ${run.heard.toLocaleTimeString()}.` : "No news.";
  if (error instanceof Refused) return notice("bad", since, error.message);
  if (!run || !isOwnPage(run)) return notice("bad", since, `The server can't be reached. (${error.message})`);
  const lost = `It was killed, or the connection is lost. To find out: grpo dashboard ${run.folder}`;
  return run.status.alive && notice("bad", since, `${lost} (${error.message})`);
}

// It never gives up, as a run that has ended may be resumed, at the same address.
async function follow() {
  const known = [],
    troubles = [];
  for (let count = 1, wait = 0, shown; ;) {
    for (let index = 0; index < count; index++) {
      try {
        known[index] = await updated(index, known[index], index ? 0 : wait);
        [count, troubles[index]] = [known[index].runs, null];
      } catch (error) {
        if (known[index]) known[index].lost = error instanceof Refused ? "unreadable" : "unreachable";
        troubles[index] = troubleOf(known[index], error);
      }
    }
    runs = known.slice(0, count).filter(Boolean);
    fill(byId("trouble"), troubles.slice(0, count));
    const news = JSON.stringify(runs.map((run) => [run.news, run.lost]));
    if (news !== shown) show();
    shown = news;
    const [first] = known;
    wait = first && !first.lost && (first.status.alive || !isOwnPage(first)) ? 1 : 0;
    if (!wait) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// A phone's first screen has room only for the summaries.
function foldOnAPhone() {
  for (const id of ["tasks", "warnings"]) byId(id).open = !NARROW.matches;
}

window.onpopstate = show;
NARROW.onchange = foldOnAPhone;
foldOnAPhone();
byId("smooth").onchange = (event) => go({ smooth: event.target.checked ? null : "no" });
matchMedia("(prefers-color-scheme: dark)").onchange = show;
startZoom();
startBrowser();
if (runs.length) show();
else follow();
