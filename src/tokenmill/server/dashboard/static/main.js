// Polls the server and hands its answers to the panels.

import { Refusal, get, hasKey } from "./api.js";
import { showCharts, showLatest } from "./charts.js";
import { askForKey, changeView, currentView, setUpControls, showChoices } from "./controls.js";
import { setUpSearch } from "./detail.js";
import { showDiagnosis } from "./diagnosis.js";
import { fill, find, h, setTone } from "./dom.js";
import { showLatency } from "./latency.js";
import { showCaches, showErrors, showMemory } from "./meters.js";
import { setUpPlayground } from "./playground.js";
import { showRetrieval } from "./retrieval.js";
import { showSteps } from "./steps.js";
import { showUsage, usageQuery } from "./usage.js";
import { showRequests } from "./waterfall.js";

const TICK_S = 5;
const TICK_TIMEOUT_MS = 10_000;
const MAX_POLL_S = 120;
const WATERFALL_ROWS = 25;

let timer;
let latestTick = 0;
let panelsDueMs = 0;

function refresh() {
  panelsDueMs = 0;
  tick();
}

/**
 * Every tick asks for the last few samples, which costs the server next to nothing. That keeps "Live" and the legends
 * true at any range. The panels cost more, and are fetched only when they are due.
 */
async function tick() {
  clearTimeout(timer);
  if (document.hidden) return;
  const thisTick = ++latestTick;
  const view = currentView();
  const answers = await ask(view).catch((error) => error);
  if (thisTick !== latestTick) return; // the user has asked for something else meanwhile
  let goesOn = !view.until; // a view of the past does not change
  if (answers instanceof Error) {
    panelsDueMs = 0;
    goesOn = showFailure(answers);
  } else if (answers.stats) {
    show(view, answers);
  }
  showLatest(answers.latest);
  if (goesOn) timer = setTimeout(tick, TICK_S * 1000);
}

async function ask({ model_name, replica, window, until, order, outcome, days }) {
  const newest = await get("stats/series", { model_name, replica, until, window: TICK_S }, TICK_TIMEOUT_MS);
  if (performance.now() < panelsDueMs) return { latest: newest };
  const stats = await get("stats", { model_name, replica, window, until });
  const sameWindow = { model_name, replica, window, until: stats.window.end_unix };
  const [latest, history, usage, listing] = await Promise.all([
    get("stats/series", { ...sameWindow, window: TICK_S }), // again, so that a legend matches the end of its line
    get("stats/series", sameWindow),
    get("stats/usage", usageQuery({ model_name, days }, stats.window.end_unix)),
    // Single requests may need a stronger key than the rest of the page.
    get("stats/requests", { ...sameWindow, order, outcome, limit: WATERFALL_ROWS }).catch((error) => {
      if (error instanceof Refusal) return error;
      throw error;
    }),
  ]);
  return { latest, stats, history, usage, listing };
}

function show(view, { stats, history, usage, listing }) {
  const isLive = !view.until;
  showConnection(isLive ? "Live" : "History", isLive ? "good" : "muted", { banner: stats.history.problem });
  const waitS = pollSeconds(stats);
  panelsDueMs = performance.now() + (waitS - TICK_S) * 1000; // the first tick after that is the last one in time
  fill("#pace", isLive && waitS >= 2 * TICK_S && `Panels update every ${Math.round(waitS)} s`);
  showChoices(stats);
  showDiagnosis(stats);
  showLatency(stats);
  showErrors(stats);
  showMemory(stats, history);
  showCaches(stats);
  showUsage(usage);
  showRetrieval(stats);
  showSteps(stats);
  showRequests(stats, listing, view.order);
  showCharts(stats, history);
}

/** The more an answer rests on, the more it costs the server and the less it changes. */
function pollSeconds({ window, requests, latency_ms }) {
  const byWork = Math.max(window.seconds / 100, requests.total / 200, latency_ms.inter_token.count / 50_000);
  return Math.min(MAX_POLL_S, Math.max(TICK_S, byWork));
}

/** Gives whether to try again, which is of no use if only the user can help. */
function showFailure(error) {
  if (error.status === 401) {
    const reason = hasKey() ? "The server refused that key. Try again." : "Enter its API key or its admin key.";
    const button = h("button", { onclick: () => askForKey(reason) }, "Enter the key");
    showConnection("Locked", "amber", { banner: ["This server needs a key. ", button], stale: true });
    askForKey(reason);
    return false;
  }
  if (["model_name", "replica"].includes(error.param)) {
    changeView({ [error.param]: "" }); // an old link, to one that is gone
    return false;
  }
  if (error.status === 400) {
    showConnection("Bad address", "amber", { banner: error.message, stale: true });
    return false;
  }
  const cause = error instanceof Refusal ? error.message : "The server does not answer.";
  const banner = `${cause} The panels show its last answer, and the page keeps trying.`;
  showConnection("Disconnected", "bad", { banner, stale: true });
  return true;
}

function showConnection(state, tone, { banner, stale = false }) {
  fill("#connection", state);
  setTone(find("#connection"), tone);
  fill("#pace");
  fill("#banner", banner);
  find("#banner").hidden = !banner;
  find("main").classList.toggle("stale", stale);
}

setUpControls(refresh);
setUpSearch();
setUpPlayground();
document.addEventListener("visibilitychange", refresh);
refresh();
