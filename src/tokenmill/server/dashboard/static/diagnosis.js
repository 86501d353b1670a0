// The server's findings, and where an average request spends its time.

import { showCaption } from "./caption.js";
import { fill, h, shortName } from "./dom.js";
import { counted, duration, percent } from "./format.js";
import { stageBar, stageLegend } from "./stages.js";

const SETTING = /(--[a-z][a-z-]*(?: (?:Q|B?F)\d+\b)?|max_tokens|num_hits|chunk_size|rawText|documentId)/;

export function showDiagnosis(stats) {
  const problemsFirst = stats.diagnosis.toSorted((a, b) => (b.severity === "problem") - (a.severity === "problem"));
  const cards = problemsFirst.length ? problemsFirst.map(findingCard) : allClear(stats);
  fill("#diagnosis .body", h("div.findings", cards), stats.coverage.requests > 0 && timeSplit(stats));
  showCaption("#diagnosis", stats, counted(stats.requests.total, "request"));
}

function findingCard({ title, model_name, severity, evidence, advice }) {
  return h(
    "article.finding",
    { tone: severity === "problem" ? "bad" : "amber" },
    h("header", h("h3", title), shortName(model_name, "span.note.name")),
    h("p.evidence", evidence),
    h(
      "p",
      advice.split(SETTING).map((part, index) => (index % 2 ? h("code", part) : part)),
    ),
  );
}

function allClear({ requests, models }) {
  const card = (tone, title, text) => h("article.finding", { tone }, h("h3", title), h("p.evidence", text));
  if (!requests.total) {
    const running = models.reduce((sum, model) => sum + model.running, 0);
    const hint = running ? `${counted(running, "request")} running now.` : "Send one, or choose a longer range.";
    return card("slate", "No request ended in this range", hint);
  }
  if (!requests.ok) {
    return card(
      "amber",
      "No request succeeded",
      "The engine shows no bottleneck. The waterfall says how each one ended.",
    );
  }
  const evidence = "The cache has room, little time is lost in the queue, and neither prompts nor answers are long.";
  return card("good", "No bottleneck found", evidence);
}

function timeSplit({ stages_ms, latency_ms }) {
  const total = latency_ms.end_to_end.mean;
  const meanOf = (stage) => stages_ms[stage].mean;
  const legend = stageLegend((stage) => percent(meanOf(stage) / total));
  legend.prepend(h("span", "Mean request", h("b", duration(total))));
  return h("div.time-split", stageBar(meanOf), legend);
}
