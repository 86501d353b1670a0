// One row per request, with its stages and its token gaps.

import { Refusal } from "./api.js";
import { showCaption } from "./caption.js";
import { askForKey } from "./controls.js";
import { openRequest } from "./detail.js";
import { emptyState, fill, h, shortName } from "./dom.js";
import { counted, duration, instant, number } from "./format.js";
import { faultyField, gapBars, outcomePill, stageBar, stageLegend } from "./stages.js";

const ID_TAIL = 8; // the server finds a request by this much of its id
const MAX_SPREAD = 8; // requests spread over more than this many times the longest would be slivers on a clock

export function showRequests(stats, listing, order) {
  if (listing instanceof Refusal) {
    const canSignIn = listing.code !== "local_clients_only" && [401, 403].includes(listing.status);
    const onclick = () => askForKey("Single requests are shown only with the admin key.");
    fill(
      "#requests .body",
      emptyState(h("p", listing.message), canSignIn && h("button", { onclick }, "Enter the admin key")),
    );
    showCaption("#requests", stats, counted(stats.requests.total, "request"));
    return;
  }
  const { requests, total } = listing;
  const content = requests.length
    ? [stageLegend(), table(requests, order, stats.replicas.length > 0)]
    : emptyState("No request to show in this range.");
  fill("#requests .body", content);
  showCaption("#requests", stats, `${number(requests.length)} of ${counted(total, "request")}`);
}

function table(requests, order, inCluster) {
  const axis = timeAxis(requests, order);
  const longestGap = Math.max(...requests.map((request) => request.max_gap_ms ?? 0));
  const head = h(
    "tr",
    ["Request", "Started", "Model", ...(inCluster ? ["Replica"] : []), "Outcome"].map((name) => h("th.left", name)),
    ["In", "Out", "First token", "Total"].map((name) => h("th", name)),
    h(
      "th.lane",
      h(
        "div.axis",
        axis.labels.map((label) => h("span", label)),
      ),
    ),
    h("th.left", "Token gaps"),
    h("th", "Longest"),
  );
  return h(
    "table",
    h("thead", head),
    h(
      "tbody",
      requests.map((request) => row(request, axis, longestGap, inCluster)),
    ),
  );
}

/** Requests that overlap share a clock. Others all start at zero, so that their lengths compare. */
function timeAxis(requests, order) {
  const start = Math.min(...requests.map((request) => request.started_unix));
  const end = Math.max(...requests.map((request) => request.ended_unix));
  const longestMs = Math.max(...requests.map((request) => request.end_to_end_ms));
  const spanMs = (end - start) * 1000;
  if (order === "recent" && spanMs <= MAX_SPREAD * longestMs) {
    const labels = [instant(start), `Stages on the clock, ${duration(spanMs)}`, instant(end)];
    return { labels, spanMs, offsetMs: (request) => (request.started_unix - start) * 1000 };
  }
  return { labels: ["0", "Stages since arrival", duration(longestMs)], spanMs: longestMs, offsetMs: () => 0 };
}

function row(request, axis, longestGap, inCluster) {
  const along = (ms) => `${(100 * ms) / axis.spanMs}%`;
  const name = (text) => h("td.left", shortName(text ?? "–", "div.name"));
  const place = { marginLeft: along(axis.offsetMs(request)), width: along(request.end_to_end_ms) };
  return h(
    "tr",
    { onclick: () => openRequest(request.id) },
    h("td.left", h("button.id", { title: request.id }, `…${request.id.slice(-ID_TAIL)}`)),
    h("td.left", instant(request.started_unix)),
    name(request.model_name),
    inCluster && name(request.replica),
    h("td.left", outcomePill(request), faultyField(request)),
    [request.prompt_tokens, request.output_tokens].map((count) => h("td", number(count))),
    [request.ttft_ms, request.end_to_end_ms].map((ms) => h("td", duration(ms))),
    h(
      "td.lane",
      stageBar((stage) => request[`${stage}_ms`], { style: place }),
    ),
    h("td", gapBars(request.gap_profile_ms, longestGap)),
    h("td", duration(request.max_gap_ms)),
  );
}
