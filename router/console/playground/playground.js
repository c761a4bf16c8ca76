// The playground's conversation: sends each turn, and keeps the message history.

import { plural } from "../format.js";
import { Composer } from "./composer.js";
import { BadSetting } from "./json-field.js";
import { Reply } from "./reply.js";
import { ResultsForm } from "./results.js";
import { Settings } from "./settings.js";
import { Starters } from "./starters.js";
import { Transcript } from "./transcript.js";
import { ReplyTurn, userTurn } from "./turns.js";

export class Playground {
  #root;
  #api;
  #composer;
  #settings;
  #transcript;
  #starters;
  #chat;
  #outage = null; // the error of a message that failed because the cluster was down
  #couldServe = true;

  constructor(root, api) {
    const find = (selector) => root.querySelector(selector);
    const stop = () => this.stop();
    this.#root = root;
    this.#api = api;
    this.#transcript = new Transcript(find("#scroller"));
    this.#composer = new Composer(find("#composer"), (draft) => this.#say(draft), stop);
    this.#settings = new Settings(find("#settings"), (model) => {
      this.#composer.takesImages = model?.hasVision;
    });
    this.#starters = new Starters(root, this.#composer, this.#settings);
    find("#new-chat").addEventListener("click", () => this.#begin());
    find("#show-settings").addEventListener("click", () => this.#showSettings());
    addEventListener("keydown", ({ key }) => key === "Escape" && !root.hidden && stop());
    this.#begin();
  }

  setModels(models) {
    this.#settings.setModels(models);
  }

  focus() {
    this.#composer.focus();
  }

  restore(storage) {
    this.#settings.restore(storage);
    this.#composer.restore(storage);
  }

  stop() {
    this.#chat?.controller?.abort();
  }

  /** Clears an outage error once the cluster can serve again. */
  noteHealth(canServe) {
    // A router's error may still apply if the cluster has reported ready throughout.
    const isBack = canServe && !(this.#couldServe && this.#outage?.cameFromRouter);
    this.#couldServe = canServe;
    if (!(isBack && this.#outage)) return;
    this.#outage = null;
    this.#composer.note("Your last message got no reply. The cluster can take it now.");
  }

  #begin() {
    this.stop();
    this.#chat = { session: newSession(), messages: [], controller: null };
    this.#root.querySelector("#session").textContent = `Session ${this.#chat.session}`;
    this.#transcript.clear();
    this.#composer.state = "idle";
    this.#starters.reset();
    this.#showError(null);
    this.focus();
  }

  #showError(error) {
    this.#outage = error?.isTemporary ? error : null;
    this.#composer.showError(error?.message ?? "");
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
    const send = (results) => {
      form.lock(true);
      this.#exchange(results, open);
    };
    // Declined results go out with the next message, so declining sends no request.
    const decline = (results) => {
      form.lock(true);
      this.#chat.messages.push(...results);
      this.#composer.state = "idle";
      this.#showError(null);
      this.focus();
    };
    const form = new ResultsForm(calls, send, decline);
    this.#transcript.add(form.node);
    open();
  }

  /** Sends the `added` messages. If no output comes, calls `undo` and keeps them out of history. */
  async #exchange(added, undo) {
    const chat = this.#chat;
    const body = this.#request([...chat.messages, ...added], undo);
    if (!body) return;
    const reply = new Reply();
    const turn = new ReplyTurn(reply, this.#settings.model, body);
    const failure = await this.#stream(chat, body, turn).catch((error) => error);
    const wasStopped = chat.controller.signal.aborted;
    if (chat !== this.#chat) return;
    if (failure && !reply.hasOutput) {
      turn.node.remove();
      undo();
      if (!wasStopped) return this.#showError(failure);
      return this.#composer.note(stoppedEarly(reply));
    }
    this.#settings.endExample(["tool_choice"]); // an example forces only its own call
    chat.messages.push(...added, reply.message);
    this.#transcript.follow(() => turn.end(failure && (wasStopped ? "Stopped." : failure.message)));
    this.#composer.state = "idle";
    if (reply.completeCalls.length) this.#askForResults(reply.completeCalls);
    else if (!this.#isBusyElsewhere) this.focus();
  }

  get #isBusyElsewhere() {
    return !getSelection().isCollapsed || this.#root.querySelector("#settings:focus-within");
  }

  #request(messages, undo) {
    try {
      return this.#settings.request(messages);
    } catch (error) {
      if (!(error instanceof BadSetting)) throw error;
      undo();
      this.#showError(error);
      this.#showSettings(true);
      error.field.closest("details")?.setAttribute("open", "");
      error.field.focus();
      error.field.parentNode.scrollIntoView({ block: "nearest" }); // with the findings under it
      return null;
    }
  }

  #stream(chat, body, turn) {
    chat.controller = new AbortController();
    this.#composer.state = "replying";
    this.#showError(null);
    this.#showSettings(false);
    this.#transcript.add(turn.node);
    const redraw = oncePerFrame(() => this.#transcript.follow(() => turn.draw()));
    return turn.reply.stream(this.#api, body, chat.session, chat.controller.signal, redraw);
  }
}

/** A prompt is billed once a worker accepts it, which the response headers show. */
function stoppedEarly({ decode, usage }) {
  if (!decode) return "";
  const size = usage ? ` of ${plural(usage.prompt_tokens, "token")}` : "";
  return `Stopped before the first token. The prompt${size} still counts as usage.`;
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

/** Avoids `randomUUID`, which is unavailable on plain HTTP. */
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
