// The table of percentiles: the whole request first, then each stage.

import { showCaption } from "./caption.js";
import { emptyState, fill, h, swatch, tableHead } from "./dom.js";
import { counted, duration, number } from "./format.js";
import { STAGES } from "./stages.js";

const COLUMNS = ["mean", "min", "p50", "p95", "p99", "max"];
const TOTALS = [
  { key: "ttft", label: "Time to first token", title: "From the request's arrival to its first token" },
  { key: "inter_token", label: "Inter-token gap", title: "From each token to the next one of the same request" },
  { key: "end_to_end", label: "End to end", title: "From the request's arrival until its last byte is sent" },
];

export function showLatency(stats) {
  const { latency_ms, stages_ms, coverage, throughput } = stats;
  const table = h(
    "table",
    tableHead(["", "samples", ...COLUMNS]),
    h(
      "tbody.totals",
      TOTALS.map(({ key, label, title }) => row(h("th", { title }, label), latency_ms[key])),
    ),
    h(
      "tbody",
      STAGES.map(({ key, label, tone }) => row(h("th", swatch(tone), label), stages_ms[key])),
    ),
  );
  fill("#latency .body", coverage.requests ? table : emptyState("No request succeeded in this range."));
  const rate = coverage.requests ? `, ${number(throughput.output_tokens_per_s)} output tokens per second` : "";
  const warmUp = stats.models.length > 0 && duration(Math.max(...stats.models.map((model) => model.warm_up_ms)));
  const notes = [
    table.querySelector(".unreliable") && "* Unreliable: too few samples for this tail.",
    warmUp && `Warm-up at load (${stats.models.length > 1 ? "up to " : ""}${warmUp}) is not included.`,
  ];
  showCaption("#latency", stats, counted(coverage.requests, "request") + rate, notes.filter(Boolean).join(" "));
}

function row(heading, figures) {
  const cell = (name) =>
    figures.count && figures.unreliable.includes(name)
      ? h("td.unreliable", `${duration(figures[name])}*`)
      : h("td", duration(figures[name]));
  return h("tr", heading, h("td", number(figures.count)), COLUMNS.map(cell));
}
