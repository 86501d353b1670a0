// The server's findings, and where an average request of each model spends its time.

import { showCaption } from "./caption.js";
import { fill, h, shortName } from "./dom.js";
import { counted, duration, number, percent } from "./format.js";
import { stageBar, stageLegend } from "./stages.js";

const SETTING = /(--[a-z][a-z-]*(?: (?:Q|B?F)\d+\b)?|max_tokens|num_hits|chunk_size|rawText|documentId)/;
const BAR_NOTE = "Each bar is a model's mean request, counting those that timed out or whose client left.";

export function showDiagnosis(stats) {
  const problemsFirst = stats.diagnosis.toSorted((a, b) => (b.severity === "problem") - (a.severity === "problem"));
  const cards = problemsFirst.length ? problemsFirst.map(findingCard) : allClear(stats);
  const splits = stats.time_spent.map((spent) => timeSplit(spent, stats.model_names.length > 1));
  fill("#diagnosis .body", h("div.findings", cards), splits);
  showCaption("#diagnosis", stats, counted(stats.requests.total, "request"), splits.length > 0 && BAR_NOTE);
}

function findingCard({ title, model_name, severity, evidence, advice }) {
  return h(
    "article.finding",
    { tone: severity === "problem" ? "bad" : "amber" },
    h("header", h("h3", title), shortName(model_name ?? "No served model named", "span.note.name")),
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
    return card("amber", "No request succeeded", "The engine shows no bottleneck. The waterfall says how each ended.");
  }
  const unanswered = [
    requests.failed > 0 && `${number(requests.failed)} failed`,
    requests.client_left > requests.ok && `${number(requests.client_left)} lost their client`,
  ].filter(Boolean);
  if (unanswered.length) {
    const title = `Of ${counted(requests.total, "request")}, ${unanswered.join(" and ")}`;
    return card("slate", title, "The engine shows no bottleneck. The waterfall says how each ended.");
  }
  return card("good", "No bottleneck found", "No request failed, and no stage or limit is slow enough to blame.");
}

function timeSplit({ model_name, requests, mean_ms }, namesModel) {
  const meanOf = (stage) => mean_ms[stage];
  const legend = stageLegend((stage) => percent(meanOf(stage) / (mean_ms.end_to_end || 1)));
  legend.prepend(h("span", `Mean of ${counted(requests, "request")}`, h("b", duration(mean_ms.end_to_end))));
  if (namesModel) legend.prepend(shortName(model_name));
  return h("div.time-split", stageBar(meanOf), legend);
}
