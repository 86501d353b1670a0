// Where the time of an engine step goes, op by op.

import { showCaption } from "./caption.js";
import { emptyState, fill, h, shortName, tableHead, track } from "./dom.js";
import { counted, duration, number, percent } from "./format.js";

const KINDS = {
  prefill: { label: "Prefill steps", tone: "teal" },
  decode: { label: "Decode steps", tone: "blue" },
};
const OUTSIDE_OPS = "outside_ops";

export function showSteps(stats) {
  const { steps, workload } = stats;
  const tables = h(
    "div.profiles",
    steps.map((profile) => table(profile, stats.model_names.length > 1)),
  );
  fill("#steps .body", steps.length ? tables : emptyState("No step had its ops timed in this range."));
  const drafts =
    workload.drafted_tokens > 0 &&
    `Speculation: ${percent(workload.acceptance_rate)} of ${number(workload.drafted_tokens)} drafted tokens accepted.`;
  const count = steps.reduce((sum, profile) => sum + profile.count, 0);
  showCaption("#steps", stats, counted(count, "step"), drafts);
}

function table({ model_name, kind, count, mean_ms, ops }, namesModel) {
  const { label, tone } = KINDS[kind];
  const row = ({ op, mean_ms, share }) =>
    h(
      "tr",
      h("th", op === OUTSIDE_OPS ? "between ops" : op),
      h("td", duration(mean_ms)),
      h("td.share", track(share, op === OUTSIDE_OPS ? "slate" : tone)),
      h("td", percent(share)),
    );
  return h(
    "table",
    namesModel && h("caption", shortName(model_name, "div.name")),
    tableHead([label, "per step", "", "share"]),
    h(
      "tbody",
      ops.map(row),
      h("tr.sum", h("th", `Mean of ${number(count)}`), h("td", duration(mean_ms)), h("td"), h("td")),
    ),
  );
}
