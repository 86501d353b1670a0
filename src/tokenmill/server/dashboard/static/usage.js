// What each key has used of each model. It goes by whole days, so it has a period of its own.

import { emptyState, fill, h, shortName, track } from "./dom.js";
import { counted, duration, number, percent } from "./format.js";

const DAY_MS = 86_400_000;
const MAX_ROWS = 50;
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Cached",
  output_tokens: "Output tokens",
};

const utcDay = (ms) => new Date(ms).toISOString().slice(0, 10);

/** Gives the parameters of /stats/usage for the `days` that end with the view. */
export function usageQuery({ model_name, days }, endUnix) {
  const endMs = endUnix * 1000;
  const first = new Date(endMs - (days - 1) * DAY_MS); // "all" makes no date, and then the period has no start
  return { model_name, by: "key,model", since: first > 0 && utcDay(first), until: first > 0 && utcDay(endMs) };
}

export function showUsage({ usage, total, persistent, problem }) {
  const heaviest = usage.toSorted((a, b) => b.engine_s - a.engine_s).slice(0, MAX_ROWS);
  fill("#usage .body", usage.length ? table(heaviest, total) : emptyState("No usage in this period."));
  fill(
    "#usage footer",
    usage.length > MAX_ROWS && `The first ${MAX_ROWS} of ${counted(usage.length, "row")}; tokenmill usage lists all. `,
    "Days are in UTC. Only the admin key sees the usage of other keys. ",
    problem ?? (!persistent && "Without --data-dir, this covers only the time since the server started."),
  );
}

function table(rows, total) {
  const figures = (row) => [
    ...Object.keys(COUNTS).map((name) => h("td", number(row[name]))),
    h("td", duration(1000 * row.engine_s)),
  ];
  const line = (row) => {
    const share = row.engine_s / (total.engine_s || 1);
    const names = [row.key_name, row.model_name].map((name) => h("td.left", shortName(name, "div.name")));
    return h("tr", names, figures(row), h("td.share", track(share, "blue")), h("td", percent(share)));
  };
  const head = h(
    "tr",
    ["Key", "Model"].map((name) => h("th.left", name)),
    [...Object.values(COUNTS), "Engine time", "", "of the total"].map((name) => h("th", name)),
  );
  const sum = h("tr.sum", h("td.left", "Total"), h("td"), figures(total), h("td"), h("td"));
  return h("table", h("thead", head), h("tbody", rows.map(line), sum));
}
