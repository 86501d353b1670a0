// The footer of every panel: its model, its time boundaries, its sample count and the workload behind it.

import { fill, h } from "./dom.js";
import { counted, instant, number, percent } from "./format.js";

export function showCaption(panel, stats, samples, note) {
  const { start_unix, end_unix } = stats.window;
  const replicas = stats.replicas.length > 0 && counted(stats.replicas.length, "replica");
  const source = [stats.model_name ?? "All models", stats.replica ? `replica ${stats.replica}` : replicas];
  const scope = [...source.filter(Boolean), `${instant(start_unix)} to ${instant(end_unix)}`, samples];
  fill(`${panel} > footer`, note && h("p.hint", note), h("p", scope.join(" · ")), h("p", workload(stats)));
}

function workload({ workload, coverage, requests }) {
  const setups = distinct(workload.setups.map((setup) => `${setup.weights} weights, ${setup.kv_cache} cache`));
  const machines = distinct(workload.setups.map((setup) => `${setup.hardware}, ${counted(setup.threads, "thread")}`));
  const parts = coverage.requests ? traffic(workload) : ["no successful requests"];
  if (!coverage.complete) {
    const covered = `${number(coverage.requests)} of ${number(requests.ok)}`;
    parts.unshift(`only the newest ${covered} successful requests, from ${instant(coverage.start_unix)}`);
  }
  return `Workload: ${[...parts, setups, machines].filter(Boolean).join(" · ")}`;
}

function traffic({ prompt_tokens, output_tokens, concurrency, samplers, cache_hit_rate }) {
  const [commonest, ...others] = Object.keys(samplers);
  return [
    `mean ${number(prompt_tokens.mean)} tokens in, ${number(output_tokens.mean)} out`,
    `concurrency ${number(concurrency.mean)} (max ${concurrency.max})`,
    others.length ? `${commonest} and ${counted(others.length, "other sampler")}` : commonest,
    `${percent(cache_hit_rate)} cache hits`,
  ];
}

const distinct = (texts) => [...new Set(texts)].join(" / ");
