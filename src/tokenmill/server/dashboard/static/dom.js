// Builds elements. Strings always become text nodes, so nothing from the server is ever parsed as markup.

export const find = (selector) => document.querySelector(selector);

/** `h("p.note", { title, tone, style }, ...children)`. The options may be left out. */
export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const { tone, style, ...properties } = children[0]?.constructor === Object ? children.shift() : {};
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  Object.assign(element.style, style);
  if (tone) setTone(element, tone);
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** `tone` names one of the theme's colours. */
export function setTone(element, tone) {
  element.style.setProperty("--tone", `var(--${tone})`);
}

/** Leaves equal content alone, so that a refresh does not take away the reader's selection or focus. */
export function fill(selector, ...children) {
  const target = find(selector);
  const fresh = target.cloneNode();
  fresh.append(...children.flat().filter(Boolean));
  if (!fresh.isEqualNode(target)) target.replaceChildren(...fresh.childNodes);
}

export const emptyState = (...children) => h("div.empty", ...children);
export const shortName = (name, spec = "span.name") => h(spec, { title: name }, h("bdi", name));
export const swatch = (tone) => h("i.swatch", { tone });
export const track = (share, tone) => h("div.track", h("span", { tone, style: { width: `${share * 100}%` } }));

export function tableHead(names) {
  const cells = names.map((name) => h("th", name));
  return h("thead", h("tr", cells));
}
