// Prompts, conversations, images, and the tree of an agent's calls. `reading` is the run and the text searched for.

const UNFOLDED_CHARACTERS = 300;
const UNFOLDED_LINES = 4;

function highlighted(text, { search }) {
  if (!search) return text;
  const parts = text.split(
    new RegExp(`(${search.replace(/[^\w\s]/g, (sign) => (sign < "\x80" ? `\\${sign}` : sign))})`, "i"),
  );
  return parts.map((part, index) => (index % 2 ? make("mark", "", part) : part));
}

function imageOf(name, { run }) {
  const frame = make("div", "image dim", "Loading the image…");
  const missing = (why) => fill(frame, `No image: ${why}`);
  const show = (src) => {
    const onerror = () => missing("its file is damaged");
    frame.replaceChildren(Object.assign(make("img"), { src, alt: "An image in the message", onerror }));
  };
  imageUrl(run, name).then(show, (error) => missing(error.message));
  return frame;
}

function contentOf(content, reading) {
  if (content == null || typeof content === "string") return highlighted(content ?? "", reading);
  if (Array.isArray(content)) return content.flatMap((part) => contentOf(part, reading));
  if (content.type === "image") return imageOf(content.image, reading);
  return contentOf(content.type === "text" ? content.text : JSON.stringify(content), reading);
}

const toolName = (call) => (call?.function ?? call)?.name;
const toolCalls = (message) => [message.tool_calls ?? []].flat();

function turnOf(message, reading) {
  const { role, content, name, reasoning_content, tool_calls, tool_call_id, ...others } = message;
  const toolCall = (call) =>
    make("div", "tool", make("b", "", toolName(call)), " ", contentOf((call?.function ?? call)?.arguments, reading));
  return make(
    "div",
    `turn ${role === "assistant" ? "own" : ""}`,
    make("div", "role", role, name && `: ${name}`),
    reasoning_content && make("div", "dim", contentOf(reasoning_content, reading)),
    contentOf(content, reading),
    toolCalls(message).map(toolCall),
    Object.keys(others).length > 0 && make("div", "dim", contentOf(others, reading)),
  );
}

function textOf(content, reading) {
  if (!content?.length) return make("div", "text", make("i", "dim", "empty"));
  const turns = Array.isArray(content) && content.map((message) => turnOf(message, reading));
  return make("div", "text", turns || highlighted(content, reading));
}

// A long system message or a list of examples is folded, or it would push the question out of sight.
function promptOf(messages, reading) {
  const isSystem = ({ role }) => role === "system" || role === "developer";
  const question = messages.findLastIndex(({ role }) => role === "user");
  const isBefore = (message, index) => index < question && (isSystem(message) || message.role === "assistant");
  const earlier = messages.slice(0, messages.findLastIndex(isBefore) + 1);
  const text = textsOf(earlier).join("\n");
  const isShort = text.length <= UNFOLDED_CHARACTERS && text.split("\n").length <= UNFOLDED_LINES;
  if (isShort) return make("div", "prompt", textOf(messages, reading));
  const title = earlier.every(isSystem) ? "The system message" : `${earlier.length} earlier messages`;
  const folded = make("details", "", make("summary", "dim", title), textOf(earlier, reading));
  folded.open = Boolean(reading.search) && text.toLowerCase().includes(reading.search.toLowerCase());
  return make("div", "prompt", folded, textOf(messages.slice(earlier.length), reading));
}

// The record has each call without the messages of the call before it. A reader wants it without its parent's.
function callTree(transcript) {
  const calls = [];
  for (const { continues, kept, messages } of transcript) {
    const whole = [...(calls.at(-1)?.whole.slice(0, kept) ?? []), ...messages],
      parent = calls[continues];
    const call = { number: calls.length + 1, whole, parent, children: [], own: whole.slice(parent?.whole.length ?? 0) };
    parent?.children.push(call);
    calls.push(call);
  }
  return calls;
}

// An agent's last conversation is shown above this, and may lack what it has rewritten or asked on the side.
function callsOf(transcript, reading) {
  const calls = callTree(transcript);
  const chain = ({ number, parent, children, own }) => {
    const how = parent?.children.length > 1 ? "branches from" : "continues";
    const title = `Call ${number} ${parent ? `${how} call ${parent.number}` : "starts a conversation"}`;
    const card = make("div", "call", make("h4", "", title), textOf(own, reading));
    return [card, ...(children.length === 1 ? chain(children[0]) : [branches(children)])];
  };
  const branches = (first) =>
    first.length > 0 &&
    make(
      "div",
      "branches",
      first.map((call) => make("div", "branch", chain(call))),
    );
  const ends = calls.filter((call) => !call.children.length).length;
  const tools = tally(calls.flatMap((call) => toolCalls(call.whole.at(-1)).map(toolName)));
  const facts = [ends > 1 && ` · ${ends} branches`, tools.map(([name, count]) => ` · ${name} ×${count}`)];
  const details = make("details", "calls", make("summary", "dim", `The agent's calls (${calls.length})`, ...facts));
  const open = () => details.append(branches(calls.filter((call) => !call.parent)));
  details.addEventListener("toggle", open, { once: true });
  return details;
}
