// Ask a model something, and see where the answer's time went.

import { Refusal, stream } from "./api.js";
import { contentOf, restoreAttachments, setUpAttachments, takeAttachments, thumbnail } from "./attachments.js";
import { openRequest } from "./detail.js";
import { fill, find, h } from "./dom.js";
import { counted, duration, number } from "./format.js";
import { offerModels, setUpModelChoice } from "./model-choice.js";
import { RETRIEVAL_STAGES } from "./retrieval.js";
import { STAGES, gapBars, stageBar, stageLegend } from "./stages.js";

const USAGE = { stream_options: { include_usage: true } };
const SENT_STAGES = STAGES.filter(({ key }) => key !== "transmit"); // a reply cannot know how long it takes to send

const FOLLOW_PX = 60; // a reader who has scrolled further up than this is left there

// `turns` are the earlier questions and answers.
const MODES = {
  chat: {
    path: "v1/chat/completions",
    body: (content, turns) => ({ ...USAGE, messages: [...turns, { role: "user", content }] }),
    textOf: (event) => event.choices[0]?.delta.content,
    reasoningOf: (event) => event.choices[0]?.delta.reasoning_content,
  },
  completion: {
    path: "v1/completions",
    body: (question) => ({ ...USAGE, prompt: question }),
    textOf: (event) => event.choices[0]?.text,
  },
  documents: {
    path: "generate",
    body: (question, turns, collection) => ({
      task: "generate",
      collection: collection.trim() || null,
      content: question,
      messageHistory: turns.map(({ role, content }) => ({
        type: role === "user" ? "user" : "system",
        content: Array.isArray(content) ? content.at(-1).text : content, // the images come before the text
      })),
    }),
    textOf: (event) => event.content,
  },
};

let turns = [];
let answering = null; // the AbortController of the answer under way

export function setUpPlayground() {
  const form = find("#ask");
  find("#open-playground").onclick = () => {
    find("#playground").showModal();
    form.question.focus();
    offerModels();
  };
  find("#playground").onclose = () => answering?.abort();
  form.onsubmit = (event) => {
    event.preventDefault();
    if (answering) return;
    if (form.mode.value !== "chat" && find("#attached").childElementCount) {
      fill("#not-attached", "Only a chat takes images. Choose Chat, or click an image to remove it.");
    } else {
      ask(Object.fromEntries(new FormData(form)));
    }
  };
  form.question.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  // A quick refusal puts the question back, and the second half of a double click would send it again.
  find("#send").onclick = (event) => {
    if (event.detail > 1) event.preventDefault();
  };
  find("#stop").onclick = () => {
    answering?.abort();
    form.question.focus();
  };
  find("#clear").onclick = () => {
    answering?.abort();
    turns = [];
    takeAttachments();
    fill("#transcript");
  };
  setUpAttachments();
  setUpModelChoice();
}

/** Whatever stays on screen stays in the conversation, unless its card says otherwise. */
async function ask({ question, mode, model, collection = "", max_tokens, temperature }) {
  const { path, body } = MODES[mode];
  const sampling = { model, max_tokens: Number(max_tokens), temperature: Number(temperature), stream: true };
  const isApart = mode === "completion";
  const earlier = isApart ? [] : turns;
  const answer = h("p.answer");
  const asked = h("span.note.asked", isApart ? `${model} · completion, not part of the conversation` : model);
  const images = takeAttachments();
  const shown = images.length && h("div.images", images.map(thumbnail));
  const card = h("article.turn", asked, shown, h("p.question", question), answer);
  let content = question;
  const keep = () => earlier.push({ role: "user", content }, { role: "assistant", content: answer.textContent });
  const box = find("#ask").question;
  find("#transcript").append(card);
  card.scrollIntoView({ block: "end" });
  box.value = "";
  box.focus();
  setAnswering(new AbortController());
  try {
    content = await contentOf(question, images);
    const { id, events } = await stream(path, { ...sampling, ...body(content, earlier, collection) }, answering.signal);
    const { ending, arrivals } = await write(events, MODES[mode], answer);
    keep();
    extend(card, ...sources(ending), timeline(id, ending, arrivals, sampling.max_tokens));
  } catch (error) {
    if (error.name === "AbortError") {
      keep();
      extend(card, h("p.note", "Stopped."));
    } else {
      asked.textContent = `${model} · failed, not part of the conversation`;
      extend(card, h("p.failure", error instanceof Refusal ? error.message : "The server does not answer."));
      box.value ||= question; // to be mended and sent again
      restoreAttachments(images);
    }
  } finally {
    setAnswering(null);
  }
}

/** Shows the pieces as they come. Gives their times, and the last value of each of the events' keys. */
async function write(events, { textOf, reasoningOf }, answer) {
  const reasoning = h("p.reasoning");
  const arrivals = [];
  const ending = {};
  for await (const event of events) {
    Object.assign(ending, event);
    const [thought, text] = [reasoningOf?.(event), textOf(event)];
    if (thought && !reasoning.isConnected) answer.before(reasoning);
    if (thought) extend(reasoning, thought);
    if (text) extend(answer, text);
    if (thought || text) arrivals.push(performance.now());
  }
  return { ending, arrivals };
}

function extend(element, ...children) {
  const transcript = find("#transcript");
  const isFollowing = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < FOLLOW_PX;
  element.append(...children);
  if (isFollowing) transcript.scrollTop = transcript.scrollHeight;
}

/** Stop has a place of its own: in Send's place, it would take the second half of a double click. */
function setAnswering(controller) {
  answering = controller;
  find("#send").disabled = Boolean(controller);
  find("#stop").disabled = !controller;
}

function sources({ chunksUsed = [], warnings = [] }) {
  return [
    ...warnings.map((warning) => h("p.note", warning)),
    ...[...chunksUsed]
      .sort((one, other) => one.number - other.number)
      .map(({ number, citation, excerpt, text }) =>
        h(
          "details",
          h("summary", h("span.citation", `[${number}] ${citation}`), h("span.excerpt", excerpt)),
          h("p.answer", text),
        ),
      ),
  ];
}

function timeline(id, { timings, usage }, arrivals, maxTokens) {
  const { overall } = timings; // only an answer from documents has it
  const applies = ({ key }) => key !== "image_encoding" || timings.image_encoding_ms > 0;
  const stages = overall ? RETRIEVAL_STAGES : SENT_STAGES.filter(applies);
  const msOf = (stage) => (overall ? 1000 * timings[stage].current : timings[`${stage}_ms`]);
  const gaps = arrivals.slice(1).map((arrival, index) => arrival - arrivals[index]);
  const facts = [
    `${duration(overall ? msOf("overall") : timings.total_ms)} in all`,
    timings.ttft_ms && `first token after ${duration(timings.ttft_ms)}`,
    `${counted(usage.prompt_tokens, "token")} in (${number(usage.prompt_tokens_details.cached_tokens)} cached)`,
    `${number(usage.completion_tokens)} out${usage.completion_tokens >= maxTokens ? " (the limit)" : ""}`,
    msOf("decode") > 0 && `${number((1000 * (usage.completion_tokens - 1)) / msOf("decode"))} tokens/s`,
    timings.draft_n && `${timings.draft_n_accepted} of ${timings.draft_n} drafted tokens accepted`,
  ];
  return h(
    "div.time-split",
    stageBar(msOf, { stages }),
    stageLegend((stage) => duration(msOf(stage)), stages),
    h(
      "div.summary",
      h("span.note", facts.filter(Boolean).join(" · ")),
      h("span", { title: "Gaps between pieces, as they reached this page" }, gapBars(gaps, Math.max(...gaps))),
      h("button.id", { type: "button", onclick: () => openRequest(id) }, "Record"),
    ),
  );
}
