// Asks the server, with the user's key if there is one.

const KEY_ITEM = "tokenmill.key";
const TIMEOUT_MS = 30_000;

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered with status ${status}.`);
    this.status = status;
    this.code = error?.code;
    this.param = error?.param;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

/** Throws a Refusal if the server says no, and another error if it cannot be reached. */
export async function get(path, parameters = {}, timeoutMs = TIMEOUT_MS) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  return (await call(`${path}?${query}`, { signal: AbortSignal.timeout(timeoutMs) })).json();
}

/** Posts a request for a stream. Gives its id and its events, which throw as `get` does. */
export async function stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  return { id: response.headers.get("X-Request-Id"), events: eventsOf(response) };
}

async function call(url, options) {
  const key = hasKey() && { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` };
  const response = await fetch(url, { ...options, headers: { ...options.headers, ...key } });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.error);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(response.status, event.error);
      yield event;
    }
  }
  throw new Error("The stream broke off.");
}
