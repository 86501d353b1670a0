// The panels that split a whole into parts: errors by class, memory by use, and caches by kind and tier.

import { showCaption } from "./caption.js";
import { emptyState, fill, find, h, track } from "./dom.js";
import { bytes, counted, instant, number, percent } from "./format.js";
import { faultyField } from "./stages.js";

const MAX_CAUSES = 4; // more would stretch the whole row of panels
const ERROR_CLASSES = [
  { key: "validation", label: "Validation", tone: "violet" },
  { key: "overload", label: "Overload", tone: "amber" },
  { key: "timeout", label: "Timeout", tone: "pink" },
  { key: "internal", label: "Internal", tone: "bad" },
];
const MEMORY_USES = [
  { key: "weights", label: "Weights", tone: "violet" },
  { key: "kv_live", label: "KV cache in use", tone: "blue" },
  { key: "kv_cached", label: "Prefix cache", tone: "teal" },
  { key: "swap", label: "Swap pool", tone: "pink" },
  { key: "scratch", label: "Scratch", tone: "slate" },
];
const CACHE_KINDS = [
  { key: "full", label: "Full attention", tone: "blue" },
  { key: "window", label: "Sliding windows", tone: "violet" },
  { key: "recurrent", label: "Recurrent states", tone: "amber" },
];

export function showErrors(stats) {
  const { requests, errors, error_rate } = stats;
  const causes = stats.error_causes.filter(({ error_code }) => error_code).slice(0, MAX_CAUSES);
  const share = (count) => (requests.total ? count / requests.total : 0);
  const left = meter("Client left (not an error)", "slate", number(requests.client_left), share(requests.client_left));
  left.classList.add("apart");
  fill(
    "#errors .body",
    headline(percent(error_rate), `${number(requests.failed)} of ${number(requests.total)} failed`),
    ERROR_CLASSES.flatMap(({ key, label, tone }) => [
      meter(label, tone, number(errors[key].count), errors[key].rate),
      ...causes.filter(({ outcome }) => outcome === key).map(cause),
    ]),
    left,
  );
  showCaption("#errors", stats, counted(requests.total, "request"));
}

export function showMemory(stats, { series }) {
  if (!series.length) {
    fill("#memory .body", emptyState("No samples in this range."));
    showCaption("#memory", stats, counted(0, "sample"));
    return;
  }
  const lastOf = ({ points }) => points.end_unix.at(-1);
  const last = Math.max(...series.map(lastOf));
  const served = series.filter((model) => last - lastOf(model) < 2); // not those that were taken down earlier
  const used = (key) => served.reduce((sum, model) => sum + model.memory_bytes[key], 0);
  const total = MEMORY_USES.reduce((sum, { key }) => sum + used(key), 0);
  fill(
    "#memory .body",
    headline(bytes(total), "in use"),
    MEMORY_USES.map(({ key, label, tone }) => meter(label, tone, bytes(used(key)), used(key) / (total || 1))),
  );
  showCaption("#memory", stats, `${counted(served.length, "sample")}, at ${instant(last)}`);
}

export function showCaches({ models }) {
  const sum = (figureOf) => models.reduce((total, model) => total + (figureOf(model) ?? 0), 0);
  const pools = CACHE_KINDS.flatMap(({ key, label, tone }) => {
    const [live, cached, capacity] = ["live", "cached", "capacity"].map((state) =>
      sum((model) => model.cache_bytes[key]?.[state]),
    );
    const kept = `${bytes(cached)} kept for later prompts`;
    return capacity ? [explained(meter(label, tone, `${bytes(live)} of ${bytes(capacity)}`, live / capacity), kept)] : [];
  });
  const queried = sum((model) => model.prefix_cache.queried_tokens);
  const hits = (tier, label, tone) => {
    const tokens = sum((model) => model.prefix_cache.hit_tokens[tier]);
    return meter(label, tone, counted(tokens, "token"), tokens / (queried || 1));
  };
  // Models and replicas may share a folder, so the sizes that they report must not be added up.
  const folders = models.map((model) => model.prefix_cache.disk_bytes).filter((size) => size != null);
  const stored = folders.length ? `${bytes(Math.max(...folders))} stored` : "Off. --cache-dir turns it on.";
  find("#caches").hidden = !pools.length;
  fill(
    "#caches .body",
    pools,
    hits("memory", "Prefix hits in memory", "teal"),
    explained(hits("disk", "Prefix hits on disk", "pink"), stored),
  );
}

const explained = (element, note) => h("div", element, h("p.note", note));
const cause = (each) => h("p.cause", h("span", each.error_code), faultyField(each), h("b", number(each.count)));
const headline = (figure, note) => h("p.headline", figure, h("span.note", note));

function meter(label, tone, value, share) {
  return h("div.meter", h("p", label, h("b", value), h("span.note", percent(share))), track(share, tone));
}
