// Which model the playground asks, and with which kind of request.

import { Refusal, get } from "./api.js";
import { currentView } from "./controls.js";
import { fill, find, h } from "./dom.js";

const POLL_MS = 5000;

let models = []; // those that generate text, as last heard
let whyNone = "Loading…";
let picked = null; // the user's own choice, with the page's filter at that time
let wantedMode = "chat";
let shownName;
let timer;

export function setUpModelChoice() {
  const { model, mode } = find("#ask");
  model.onchange = () => {
    picked = { name: model.value, filter: currentView().model_name };
    show();
  };
  mode.onchange = () => (wantedMode = mode.value);
}

/** Keeps asking while the playground is open, since the server may be down now or come back with other models. */
export async function offerModels() {
  clearTimeout(timer);
  if (!find("#playground").open) return;
  show();
  try {
    const served = (await get("stats", { window: 1 })).models.filter(({ task }) => task === "generate");
    models = [...new Map(served.map((model) => [model.model_name, model])).values()]; // a cluster lists each replica's
    whyNone = "No model that generates text is served";
  } catch (error) {
    whyNone = error instanceof Refusal ? error.message : "Waiting for the server";
  }
  show();
  clearTimeout(timer); // the playground may have been opened again meanwhile
  timer = setTimeout(offerModels, POLL_MS);
}

function show() {
  const { model, mode } = find("#ask");
  const chosen = choose();
  const options = models.map(({ model_name, has_chat_template }) =>
    h("option", { value: model_name }, has_chat_template ? model_name : `${model_name} (no chat template)`),
  );
  fill("#ask [name=model]", options.length ? options : h("option", { value: "" }, whyNone));
  model.value = chosen?.model_name ?? "";
  if (!chosen || chosen.model_name === shownName) return;
  shownName = chosen.model_name;
  // Chat stays on offer, since an encoder-decoder model takes messages without a template.
  mode.value = wantedMode === "chat" && !chosen.has_chat_template ? "completion" : wantedMode;
}

/** The user's own choice holds until the page is filtered to another model. */
function choose() {
  const filter = currentView().model_name;
  const named = (name) => models.find(({ model_name }) => model_name === name);
  const own = picked?.filter === filter ? named(picked.name) : undefined;
  return own ?? named(filter) ?? models.find((model) => model.has_chat_template) ?? models[0];
}
