// The stages of a request, drawn alike wherever they appear.

import { h, swatch } from "./dom.js";
import { duration } from "./format.js";

export const STAGES = [
  { key: "receive", label: "Receive", tone: "slate" },
  { key: "validation", label: "Validation", tone: "violet" },
  { key: "queue", label: "Queue", tone: "amber" },
  { key: "prefill", label: "Prefill", tone: "teal" },
  { key: "decode", label: "Decode", tone: "blue" },
  { key: "post_processing", label: "Post-processing", tone: "lime" },
  { key: "transmit", label: "Transmit", tone: "pink" },
];

const OUTCOME_TONES = { ok: "good", client_left: "muted" };

/** `msOf` gives the milliseconds of a stage's key. */
export function stageBar(msOf, style = {}) {
  const parts = STAGES.map(({ key, label, tone }) =>
    // Scaled up, since flex items whose factors add up to less than 1 do not fill their bar.
    h("span", { tone, title: `${label}: ${duration(msOf(key))}`, style: { flexGrow: msOf(key) * 1000 } }),
  );
  return h("div.bar", { style }, parts);
}

export function stageLegend(textOf = () => "") {
  return h(
    "div.legend",
    STAGES.map(({ key, label, tone }) => h("span", swatch(tone), label, h("b", textOf(key)))),
  );
}

export function outcomePill({ outcome }) {
  return h("span.pill", { tone: OUTCOME_TONES[outcome] ?? "bad" }, outcome.replace("_", " "));
}
