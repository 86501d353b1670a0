// Polls the server and hands its answers to the panels.

import { Refusal, get, hasKey } from "./api.js";
import { showCharts } from "./charts.js";
import { askForKey, changeView, currentView, setUpControls, showChoices } from "./controls.js";
import { setUpSearch } from "./detail.js";
import { showDiagnosis } from "./diagnosis.js";
import { fill, find, h, setTone } from "./dom.js";
import { showLatency } from "./latency.js";
import { showErrors, showMemory } from "./meters.js";
import { setUpPlayground } from "./playground.js";
import { showRetrieval } from "./retrieval.js";
import { showSteps } from "./steps.js";
import { showRequests } from "./waterfall.js";

const MIN_POLL_S = 5;
const MAX_POLL_S = 120;
const WATERFALL_ROWS = 25;

let timer;
let latestRefresh = 0;

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const thisRefresh = ++latestRefresh;
  const view = currentView();
  const answers = await ask(view).catch((error) => error);
  if (thisRefresh !== latestRefresh) return; // the user has asked for something else meanwhile
  const waitS = answers instanceof Error ? showFailure(answers) : show(view, answers);
  if (waitS) timer = setTimeout(refresh, waitS * 1000);
}

async function ask({ model_name, replica, window, until, order, outcome }) {
  const stats = await get("stats", { model_name, replica, window, until });
  const sameWindow = { model_name, replica, window, until: stats.window.end_unix };
  const [history, listing] = await Promise.all([
    get("stats/series", sameWindow),
    // Single requests may need a stronger key than the rest of the page.
    get("stats/requests", { ...sameWindow, order, outcome, limit: WATERFALL_ROWS }).catch((error) => {
      if (error instanceof Refusal) return error;
      throw error;
    }),
  ]);
  return { stats, history, listing };
}

/** Gives the seconds until the next refresh, or nothing if the view will not change. */
function show(view, { stats, history, listing }) {
  const isLive = !view.until;
  showConnection(isLive ? "Live" : "History", isLive ? "good" : "muted", { banner: stats.history.problem });
  showChoices(stats);
  showDiagnosis(stats);
  showLatency(stats);
  showErrors(stats);
  showMemory(stats, history);
  showRetrieval(stats);
  showSteps(stats);
  showRequests(stats, listing, view.order);
  showCharts(stats, history);
  return isLive && pollSeconds(stats);
}

/** The more an answer rests on, the more it costs the server and the less it changes. */
function pollSeconds({ window, requests, latency_ms }) {
  const byWork = Math.max(window.seconds / 100, requests.total / 200, latency_ms.inter_token.count / 50_000);
  return Math.min(MAX_POLL_S, Math.max(MIN_POLL_S, byWork));
}

/** Gives the seconds until the next try, or nothing if only the user can help. */
function showFailure(error) {
  if (error.status === 401) {
    const reason = hasKey() ? "The server refused that key. Try again." : "Enter its API key or its admin key.";
    const button = h("button", { onclick: () => askForKey(reason) }, "Enter the key");
    showConnection("Locked", "amber", { banner: ["This server needs a key. ", button], stale: true });
    askForKey(reason);
    return null;
  }
  if (["model_name", "replica"].includes(error.param)) {
    changeView({ [error.param]: "" }); // an old link, to one that is gone
    return null;
  }
  if (error.status === 400) {
    showConnection("Bad address", "amber", { banner: error.message, stale: true });
    return null;
  }
  const cause = error instanceof Refusal ? error.message : "The server does not answer.";
  const banner = `${cause} The panels show its last answer, and the page keeps trying.`;
  showConnection("Disconnected", "bad", { banner, stale: true });
  return MIN_POLL_S;
}

function showConnection(state, tone, { banner, stale = false }) {
  fill("#connection", state);
  setTone(find("#connection"), tone);
  fill("#banner", banner);
  find("#banner").hidden = !banner;
  find("main").classList.toggle("stale", stale);
}

setUpControls(refresh);
setUpSearch();
setUpPlayground();
document.addEventListener("visibilitychange", refresh);
refresh();
