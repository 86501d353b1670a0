// The images that go with the playground's next question. They are pasted, dropped or picked.

import { fill, find, h } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

let attached = []; // each has a name, and a promise of its data URL

export function setUpAttachments() {
  const [dialog, picker] = [find("#playground"), find("#image-files")];
  picker.accept = TYPES.join(",");
  find("#attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach([...picker.files]);
    picker.value = ""; // so that the same file can be picked again
  };
  dialog.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the copied text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    attach([...files]);
  };
  dialog.ondragover = (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
  dialog.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  };
}

/** Gives the images and empties the tray. */
export function takeAttachments() {
  const taken = attached;
  show([]);
  return taken;
}

export const restoreAttachments = (images) => show([...images, ...attached]);

/** A question without images stays a string. */
export async function contentOf(question, images) {
  if (!images.length) return question;
  const urls = await Promise.all(images.map(({ url }) => url));
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
}

export function thumbnail({ name, url }) {
  const image = h("img.thumbnail", { alt: name });
  url.then((src) => (image.src = src));
  return image;
}

function attach(files) {
  const images = files.filter(({ type }) => TYPES.includes(type));
  const others = files.filter((file) => !images.includes(file)).map(({ name }) => name);
  show([...attached, ...images.map((file) => ({ name: file.name, url: dataUrl(file) }))]);
  fill("#not-attached", others.length ? `Not a PNG, JPEG, WebP or GIF image: ${others.join(", ")}` : "");
}

/** A file that cannot be read counts as empty, which the server then says. */
function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result ?? "data:;base64,");
    reader.readAsDataURL(file);
  });
}

function show(images) {
  attached = images;
  const buttons = images.map((image) => {
    const onclick = () => show(attached.filter((other) => other !== image));
    return h("button", { type: "button", title: `Remove ${image.name}`, onclick }, thumbnail(image));
  });
  find("#attached").replaceChildren(...buttons);
  fill("#not-attached");
}
