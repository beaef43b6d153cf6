// Talks to the server: the token, requests, images, and the runs' news.

class Refused extends Error {}

const CURVE_PREFIXES = { training: "", evaluation: "eval_", warm_start: "warm_" };

// Resolves to whether a token was given.
function askForToken() {
  const dialog = byId("ask");
  if (!dialog.open) {
    byId("wrong").hidden = !sessionStorage.token;
    byId("token").value = dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    const closed = () => {
      if (dialog.returnValue) sessionStorage.token = byId("token").value.trim();
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

// Reads carry the link's token, which allows nothing else: they go on after the run's end, when anyone may take its port.
async function request(path, query = {}, method = "GET") {
  for (;;) {
    const needsRunsToken = method === "POST" || sessionStorage.readsNeedToken;
    const token = needsRunsToken ? sessionStorage.token : new URLSearchParams(location.search).get("token");
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const signal = AbortSignal.timeout(30e3);
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, headers, signal });
    if (response.ok) return path.startsWith("images/") ? response.blob() : response.json();
    const { error } = await response.json();
    if (response.status !== 401 || !(await askForToken())) throw new Refused(error);
    if (method === "GET") sessionStorage.readsNeedToken = "yes";
  }
}

// An <img> can't send the token. One request at a time, so that a page of images doesn't fill the server's queue.
const images = { urls: new Map(), queue: Promise.resolve() };

async function imageUrl(run, name) {
  if (!/^images\/[0-9a-f]{32}\.jpg$/.test(name)) throw new Error("that is no thumbnail's name");
  if (run.images && !run.images[name]) throw new Error("the run folder had no such image");
  if (run.images) return `data:image/jpeg;base64,${run.images[name]}`;
  const load = async () => {
    if (!images.urls.has(name)) images.urls.set(name, URL.createObjectURL(await request(name, { run: run.index })));
    return images.urls.get(name);
  };
  return (images.queue = images.queue.then(load, load));
}

// The server sends only the points that have changed.
function joined(old, { kept, steps, series, width }) {
  const names = new Set([...Object.keys(kept ? old.series : {}), ...Object.keys(series)]);
  const first = (values, count) => Array.from({ length: count }, (_, index) => values?.[index] ?? null);
  const whole = (name) => [name, [...first(old?.series[name], kept), ...first(series[name], steps.length)]];
  return { width, steps: [...first(old?.steps, kept), ...steps], series: Object.fromEntries([...names].map(whole)) };
}

async function updated(index, old, wait) {
  const query = { run: index, wait };
  for (const [kind, prefix] of old ? Object.entries(CURVE_PREFIXES) : []) {
    Object.assign(query, { [`${prefix}step`]: old[kind].steps.at(-1) ?? 0, [`${prefix}width`]: old[kind].width });
  }
  const view = await request("view", query);
  if (old && view.edition !== old.edition) return updated(index, null, 0); // a resume or a rollback took steps back
  const news = JSON.stringify(view);
  for (const kind in CURVE_PREFIXES) view[kind] = joined(old?.[kind], view[kind]);
  return { ...view, index, news, heard: new Date() };
}
