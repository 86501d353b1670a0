// The toolbar and the filters. The choices live in the address, so that a view can be reloaded or shared.

import { setKey } from "./api.js";
import { fill, find, h } from "./dom.js";

const DEFAULTS = { model_name: "", replica: "", window: "300", until: "", order: "recent", outcome: "", days: "30" };
const SELECTS = {
  model_name: "#model",
  replica: "#replica",
  window: "#range",
  order: "#order",
  outcome: "#outcome",
  days: "#days",
};
const THEME_ITEM = "tokenmill.theme";

export function currentView() {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

export function changeView(changes) {
  const chosen = Object.entries({ ...currentView(), ...changes }).filter(([name, value]) => value !== DEFAULTS[name]);
  location.hash = new URLSearchParams(chosen);
}

/** `onChange` is called whenever the page needs drawing again. */
export function setUpControls(onChange) {
  for (const [name, selector] of Object.entries(SELECTS)) {
    find(selector).onchange = (event) => changeView({ [name]: event.target.value });
  }
  const endAt = (ms) => changeView({ until: String(Math.ceil(ms / 1000)) });
  find("#pick-time").onclick = () => endAt(Date.now());
  find("#until").onchange = ({ target }) => target.value && endAt(new Date(target.value).getTime());
  find("#go-live").onclick = () => changeView({ until: "" });
  find("#sign-in form").onsubmit = () => {
    setKey(find("#key").value.trim());
    onChange();
  };
  addEventListener("hashchange", () => {
    showView();
    onChange();
  });
  setUpTheme(onChange);
  showView();
}

export function showChoices({ model_names, replicas, replica }) {
  showOptions("model_name", "All models", model_names);
  // The chosen replica stays on offer in a range where it did not serve.
  showOptions("replica", "All replicas", [...new Set([...replicas, replica].filter(Boolean))]);
  find("#replica-choice").hidden = !replicas.length && !replica;
}

function showOptions(parameter, all, names) {
  fill(
    SELECTS[parameter],
    h("option", { value: "" }, all),
    names.map((name) => h("option", { value: name }, name)),
  );
  find(SELECTS[parameter]).value = currentView()[parameter];
}

export function askForKey(reason) {
  const dialog = find("#sign-in");
  find("#sign-in-reason").textContent = reason;
  if (dialog.open) return;
  find("#key").value = "";
  dialog.showModal();
}

function showView() {
  const view = currentView();
  const range = find("#range");
  if (![...range.options].some((option) => option.value === view.window)) {
    range.append(h("option", { value: view.window }, `${view.window} seconds`));
  }
  for (const [name, selector] of Object.entries(SELECTS)) find(selector).value = view[name];
  find("#pick-time").hidden = Boolean(view.until);
  find("#until").hidden = find("#go-live").hidden = !view.until;
  if (document.activeElement !== find("#until")) {
    const end = new Date(view.until * 1000);
    find("#until").valueAsNumber = Math.floor(end / 60_000 - end.getTimezoneOffset()) * 60_000;
  }
}

function setUpTheme(onChange) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement;
  const other = () => (root.dataset.theme === "dark" ? "light" : "dark");
  const apply = () => {
    root.dataset.theme = localStorage.getItem(THEME_ITEM) ?? (system.matches ? "dark" : "light");
    find("#theme").textContent = other() === "dark" ? "Dark theme" : "Light theme";
  };
  system.onchange = () => {
    apply();
    onChange();
  };
  find("#theme").onclick = () => {
    localStorage.setItem(THEME_ITEM, other());
    apply();
    onChange();
  };
  apply();
}
