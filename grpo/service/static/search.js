// Finds groups: from the server, a page at a time, or among those that the page holds, as storage/episodes.py does.

const WORST = -1e300; // the reward of an episode without a score

function textsOf(value) {
  if (typeof value === "string") return [value];
  const said = Object.entries(value ?? {}).filter(([key]) => !["role", "type", "image"].includes(key));
  return said.flatMap(([, item]) => textsOf(item));
}

// A reward is shown rounded. So a bound that looks like one moves out to the last value that is shown as it.
function widened(bound, way) {
  const isShownAsIt = (value) => Number(number(value).replaceAll(",", "")) === bound;
  let inside = bound;
  let outside = bound + way * Math.abs(bound);
  for (let halvings = 0; halvings < 64 && isShownAsIt(bound); halvings++) {
    const middle = (inside + outside) / 2;
    if (isShownAsIt(middle)) inside = middle;
    else outside = middle;
  }
  return inside;
}

function withRewardsAsShown({ min_reward, max_reward, ...wanted }) {
  if (min_reward != null) wanted.min_reward = widened(min_reward, -1);
  if (max_reward != null) wanted.max_reward = widened(max_reward, 1);
  return wanted;
}

function passes(group, episode, wanted) {
  const { prompt, completion, turns, transcript, extra, error, reward, ...fields } = { ...group, ...episode };
  const says = (text) => text.toLowerCase().includes(wanted.text.toLowerCase());
  return (
    ["fate", "finish_reason", "prompt_id", "group_id", "task"].every(
      (key) => (wanted[key] ?? fields[key]) === fields[key],
    ) &&
    (!wanted.flat || group.flat) &&
    (!wanted.penalized || Boolean(episode.penalized)) &&
    (wanted.min_reward == null || (reward ?? NaN) >= wanted.min_reward) &&
    (wanted.max_reward == null || (reward ?? NaN) <= wanted.max_reward) &&
    (!wanted.text || textsOf([prompt, completion, turns, transcript, extra, error]).some(says))
  );
}

function byReward(groups, order) {
  const rank = ({ episodes }) => {
    const rewards = episodes.filter((e) => e.matches).map((e) => (e.reward ?? WORST) * (order === "worst" ? 1 : -1));
    return [Math.min(...rewards), mean(rewards)];
  };
  const ranked = groups.map((group) => [...rank(group), group]);
  return ranked.sort((a, b) => a[0] - b[0] || a[1] - b[1]).map((each) => each[2]);
}

function findAmong(groups, { step = Infinity, first_step = 0, offset = 0, limit, order, ...wanted }) {
  const marked = (group) => ({
    ...group,
    episodes: group.episodes.map((episode) => ({ ...episode, matches: passes(group, episode, wanted) })),
  });
  const found = groups
    .filter((group) => group.set === (wanted.set ?? null) && group.unfinished === Boolean(wanted.unfinished))
    .filter((group) => group.unfinished || (group.step <= step && group.step >= first_step))
    .map(marked)
    .filter((group) => group.episodes.some((episode) => episode.matches));
  if (order) return { groups: byReward(found, order).slice(0, limit), next: null };
  const end = offset + limit;
  return { groups: found.slice(offset, end), next: end < found.length ? { offset: end } : null };
}

// Yields what has been found so far, until there are `count` groups. The server looks for a moment at a time, so a
// rare episode takes many requests, and an order by reward takes all of them.
async function* searching(run, wanted, count, { groups, next }) {
  while (next && (wanted.order || groups.length < count)) {
    const query = { ...withRewardsAsShown(wanted), ...next, limit: wanted.order ? count : count - groups.length };
    const page = run.groups
      ? findAmong(run.groups, query)
      : await request("api/episodes", { ...query, run: run.index });
    [groups, next] = [[...groups, ...page.groups], page.next];
    if (wanted.order) groups = byReward(groups, wanted.order).slice(0, count);
    yield { groups, next };
  }
}
