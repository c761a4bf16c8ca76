// A conversation: sends each turn, and keeps the history that the next one needs.

import { Composer } from "./composer.js";
import { Reply } from "./reply.js";
import { ResultsForm } from "./results.js";
import { BadSetting, Settings } from "./settings.js";
import { STARTERS } from "./starters.js";
import { Transcript } from "./transcript.js";
import { ReplyTurn, userTurn } from "./turns.js";

export class Playground {
  #root;
  #api;
  #composer;
  #settings;
  #transcript;
  #chat;

  constructor(root, api) {
    const find = (selector) => root.querySelector(selector);
    const stop = () => this.#chat.stopper?.abort();
    this.#root = root;
    this.#api = api;
    this.#transcript = new Transcript(find("#scroller"));
    this.#composer = new Composer(find("#composer"), (draft) => this.#say(draft), stop);
    this.#settings = new Settings(find("#settings"), (model) => {
      this.#composer.takesImages = model.sees;
    });
    find("#new-chat").addEventListener("click", () => this.#begin());
    find("#show-settings").addEventListener("click", () => this.#showSettings());
    addEventListener("keydown", ({ key }) => key === "Escape" && !root.hidden && stop());
    for (const button of root.querySelectorAll("[data-starter]")) {
      button.addEventListener("click", () => this.#suggest(STARTERS[button.dataset.starter]));
    }
    this.#begin();
  }

  offer(models) {
    this.#settings.offer(models);
  }

  focus() {
    this.#composer.focus();
  }

  #begin() {
    this.#chat?.stopper?.abort();
    this.#chat = { session: newSession(), messages: [], stopper: null };
    this.#root.querySelector("#session").textContent = `Session ${this.#chat.session}`;
    this.#transcript.clear();
    this.#composer.state = "idle";
    this.#composer.complain("");
    this.focus();
  }

  #suggest(starter) {
    this.#settings.preset(starter);
    this.#composer.draft = { text: starter.prompt };
    this.focus();
  }

  #showSettings(isShown) {
    const shows = this.#root.classList.toggle("configuring", isShown);
    this.#root.querySelector("#show-settings").ariaExpanded = shows;
  }

  #say(draft) {
    const node = userTurn(draft);
    this.#composer.draft = {};
    this.#transcript.add(node);
    this.focus();
    this.#exchange([userMessage(draft)], () => {
      const { text, images } = this.#composer.draft; // written while this was under way
      node.remove();
      const both = `${draft.text}\n${text}`.trim();
      this.#composer.draft = { text: both, images: [...draft.images, ...images] };
      this.#composer.state = "idle";
      this.focus();
    });
  }

  #askForResults(calls) {
    const open = () => {
      this.#composer.state = "calling";
      form.lock(false);
    };
    const form = new ResultsForm(calls, (results) => {
      form.lock(true);
      this.#exchange(results, open);
    });
    this.#transcript.add(form.node);
    open();
  }

  /** If nothing comes of `news`, `takeBack` returns them: a bad one never stays in the history. */
  async #exchange(news, takeBack) {
    const chat = this.#chat;
    const body = this.#request([...chat.messages, ...news], takeBack);
    if (!body) return;
    const reply = new Reply();
    const turn = new ReplyTurn(reply, this.#settings.model, Boolean(body.response_format));
    const failure = await this.#stream(chat, body, turn).catch((error) => error);
    const wasStopped = chat.stopper.signal.aborted;
    if (chat !== this.#chat) return;
    if (failure && !reply.hasOutput) {
      turn.node.remove();
      takeBack();
      return this.#composer.complain(wasStopped ? "" : failure.message);
    }
    chat.messages.push(...news, reply.message);
    this.#transcript.follow(() => turn.end(failure && (wasStopped ? "Stopped." : failure.message)));
    this.#composer.state = "idle";
    if (reply.wholeCalls.length) this.#askForResults(reply.wholeCalls);
    else if (!this.#isBusyElsewhere) this.focus();
  }

  get #isBusyElsewhere() {
    return !getSelection().isCollapsed || this.#root.querySelector("#settings:focus-within");
  }

  #request(messages, takeBack) {
    try {
      return this.#settings.request(messages);
    } catch (error) {
      if (!(error instanceof BadSetting)) throw error;
      takeBack();
      this.#composer.complain(error.message);
      this.#showSettings(true);
      error.field.closest("details")?.setAttribute("open", "");
      error.field.focus();
      return null;
    }
  }

  #stream(chat, body, turn) {
    chat.stopper = new AbortController();
    this.#composer.state = "replying";
    this.#composer.complain("");
    this.#showSettings(false);
    this.#transcript.add(turn.node);
    const redraw = oncePerFrame(() => this.#transcript.follow(() => turn.draw()));
    return turn.reply.stream(this.#api, body, chat.session, chat.stopper.signal, redraw);
  }
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** Not `randomUUID`, which pages on plain HTTP lack. */
function newSession() {
  const random = [...crypto.getRandomValues(new Uint8Array(6))];
  return `ses_${random.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

function oncePerFrame(draw) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
}
