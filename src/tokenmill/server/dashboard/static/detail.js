// One request in full, found by its id.

import { Refusal, get } from "./api.js";
import { emptyState, fill, find, h } from "./dom.js";
import { counted, duration, instant, number } from "./format.js";
import { colour, plot } from "./plot.js";
import { RETRIEVAL_STAGES } from "./retrieval.js";
import { STAGES, outcomePill, stageBar, stageLegend } from "./stages.js";

export function setUpSearch() {
  find("#search").onsubmit = (event) => {
    event.preventDefault();
    const typed = find("#request-id").value.trim();
    openRequest(typed.replace(/^(…|\.{3})\s*(?=.)/, "")); // the waterfall shows a short id behind an ellipsis
  };
}

export async function openRequest(id) {
  const request = await get(`stats/requests/${encodeURIComponent(id)}`).catch((error) => error);
  const failure = request instanceof Refusal ? request.message : "The server does not answer.";
  fill("#detail-title", request.id ?? id);
  fill("#detail .body", request instanceof Error ? emptyState(failure) : describe(request));
  const gaps = request.gaps_ms ?? [];
  find("#detail .chart").hidden = !gaps.length;
  find("#detail").showModal();
  if (gaps.length) plotGaps(gaps);
}

function describe(request) {
  const facts = {
    Outcome: outcomePill(request),
    Status: `${request.status} ${(request.error_code ? request.outcome : request.finish_reason) ?? ""}`,
    ...(request.error_param && { "Field at fault": request.error_param }),
    Model: request.model_name ?? "–",
    ...(request.replica && { Replica: request.replica }),
    ...(request.key_name && { Key: request.key_name }),
    ...(request.user && { User: request.user }),
    ...(request.priority && { Priority: request.priority }),
    Route: request.route,
    Streamed: request.stream ? "yes" : "no",
    Started: instant(request.started_unix),
    "End to end": duration(request.end_to_end_ms),
    "Time to first token": duration(request.ttft_ms),
    "Engine time": duration(request.engine_ms),
    "Mean gap": duration(request.mean_gap_ms),
    "Longest gap": duration(request.max_gap_ms),
    Sampler: request.sampler ?? "–",
    "Prompt tokens": `${number(request.prompt_tokens)} (${number(request.cached_tokens)} cached)`,
    ...(request.parted_at_token != null && { "Left an earlier prompt": partingPlace(request) }),
    "Output tokens": number(request.output_tokens),
    "Token limit": number(request.max_tokens),
    Concurrency: number(request.concurrency),
    "Put aside": counted(request.preemptions, "time"),
    "Drafted tokens": `${number(request.drafted_tokens)} (${number(request.accepted_tokens)} accepted)`,
  };
  return [
    h(
      "dl.facts",
      Object.entries(facts).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
    ),
    timeSplit("Stages", STAGES, (stage) => request[`${stage}_ms`]),
    request.timings && timeSplit("From documents", RETRIEVAL_STAGES, (stage) => 1000 * request.timings[stage].current),
    request.gaps_ms.length > 0 && h("h3", "Gap before each token, in milliseconds"),
  ];
}

function partingPlace({ parted_at_token, parted_at_message, parted_within }) {
  const part = parted_at_message == null ? parted_within : `message ${parted_at_message}, ${parted_within}`;
  return `at token ${number(parted_at_token)}${part ? ` (${part})` : ""}`;
}

function timeSplit(title, stages, msOf) {
  const legend = stageLegend((stage) => duration(msOf(stage)), stages);
  return h("div.time-split", h("h3", title), stageBar(msOf, { stages }), legend);
}

function plotGaps(gaps) {
  const line = { color: colour("blue"), width: 1.4, shape: "hvh" };
  const trace = { x0: 2, y: gaps, name: "ms", mode: gaps.length > 1 ? "lines" : "markers", line, fill: "tozeroy" };
  plot(find("#detail .chart"), [{ ...trace, fillcolor: `${line.color}1f` }], { xaxis: { tickformat: "d" } });
}
