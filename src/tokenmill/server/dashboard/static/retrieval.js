// The timings of answers from documents, under the names that they have in a reply.

import { showCaption } from "./caption.js";
import { fill, find, h, swatch, tableHead, track } from "./dom.js";
import { counted, duration, number, percent } from "./format.js";

const COLUMNS = ["current", "min", "max", "mean"];

// In order. Those with a tone do not overlap; the other two are sums.
const TIMINGS = [
  { key: "check_indexed_documents", tone: "slate" },
  { key: "injest_and_index_documents", tone: "violet" },
  { key: "query_embedding", tone: "sky" },
  { key: "hybrid_query_search", tone: "pink" },
  { key: "reranking", tone: "plum" },
  { key: "index_and_retrieve" },
  { key: "process_input_data", tone: "lime" },
  { key: "create_prompt", tone: "good" },
  { key: "queue", tone: "amber" },
  { key: "prefill", tone: "teal" },
  { key: "decode", tone: "blue" },
  { key: "process_raw_response", tone: "sand" },
  { key: "overall" },
];
export const RETRIEVAL_STAGES = TIMINGS.filter(({ tone }) => tone).map((stage) => ({ ...stage, label: stage.key }));

export function showRetrieval(stats) {
  const { retrieval } = stats;
  find("#retrieval").hidden = !retrieval.length;
  if (!retrieval.length) return;
  fill("#retrieval .body", retrieval.map(table));
  const answers = retrieval.reduce((sum, model) => sum + model.requests, 0);
  showCaption("#retrieval", stats, counted(answers, "answer"), retrieval.map(sizes).join(" "));
}

function table({ model_name, timings }) {
  const row = ({ key, tone }) => {
    const share = timings[key].mean / (timings.overall.mean || 1);
    return h(
      tone ? "tr" : "tr.sum",
      h("th", tone && swatch(tone), key),
      COLUMNS.map((name) => h("td", duration(1000 * timings[key][name]))),
      h("td.share", tone && track(share, tone)),
      h("td", percent(share)),
    );
  };
  return h("table", tableHead([model_name, ...COLUMNS, "", "of overall"]), h("tbody", TIMINGS.map(row)));
}

function sizes({ model_name, workload }) {
  const mean = (name) => number(workload[name].mean);
  return (
    `${model_name}: mean num_hits ${mean("num_hits")}, chunk_size ${mean("chunk_size")}, ` +
    `${mean("prompt_tokens")} tokens in and ${mean("output_tokens")} out.`
  );
}
