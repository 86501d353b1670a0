// The stages of a request, drawn alike wherever they appear.

import { h, swatch } from "./dom.js";
import { duration } from "./format.js";

export const STAGES = [
  { key: "receive", label: "Receive", tone: "slate" },
  { key: "load", label: "Model load", tone: "sand" },
  { key: "validation", label: "Validation", tone: "violet" },
  { key: "queue", label: "Queue", tone: "amber" },
  { key: "image_encoding", label: "Image encoding", tone: "plum" },
  { key: "prefill", label: "Prefill", tone: "teal" },
  { key: "decode", label: "Decode", tone: "blue" },
  { key: "post_processing", label: "Post-processing", tone: "lime" },
  { key: "transmit", label: "Transmit", tone: "pink" },
];

const SVG = "http://www.w3.org/2000/svg";
const OUTCOME_TONES = { ok: "good", client_left: "muted" };

/** `msOf` gives the milliseconds of a stage's key. */
export function stageBar(msOf, { style, stages = STAGES } = {}) {
  const parts = stages.map(({ key, label, tone }) =>
    // Scaled up, since flex items whose factors add up to less than 1 do not fill their bar.
    h("span", { tone, title: `${label}: ${duration(msOf(key))}`, style: { flexGrow: msOf(key) * 1000 } }),
  );
  return h("div.bar", { style }, parts);
}

export function stageLegend(textOf = () => "", stages = STAGES) {
  return h(
    "div.legend",
    stages.map(({ key, label, tone }) => h("span", swatch(tone), label, h("b", textOf(key)))),
  );
}

/** A failure goes by its error code, which says more than its class. */
export function outcomePill({ outcome, error_code }) {
  const name = outcome.replace("_", " ");
  return h("span.pill", { tone: OUTCOME_TONES[outcome] ?? "bad", title: name }, error_code ?? name);
}

export const faultyField = ({ error_param }) =>
  error_param && h("code.field", { title: `The field at fault: ${error_param}` }, error_param);

/** Heights follow the square root, so that one stall does not flatten every other row. */
export function gapBars(gaps, longestGap) {
  const svg = document.createElementNS(SVG, "svg");
  const path = document.createElementNS(SVG, "path");
  const height = (gap) => Math.max(0.06, Math.sqrt(gap / longestGap) || 0).toFixed(2);
  path.setAttribute("d", gaps.map((gap, index) => `M${index} 1v-${height(gap)}h.7V1z`).join(""));
  svg.setAttribute("class", "gaps");
  svg.setAttribute("viewBox", `0 0 ${Math.max(gaps.length, 20)} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.append(path);
  return svg;
}
