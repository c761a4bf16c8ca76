// A conversation: sends each turn, and keeps the history that the next one needs.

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
  #outage = null; // the error of a message that the cluster was not there to take
  #couldServe = true;

  constructor(root, api) {
    const find = (selector) => root.querySelector(selector);
    const stop = () => this.stop();
    this.#root = root;
    this.#api = api;
    this.#transcript = new Transcript(find("#scroller"));
    this.#composer = new Composer(find("#composer"), (draft) => this.#say(draft), stop);
    this.#settings = new Settings(find("#settings"), (model) => {
      this.#composer.takesImages = model?.sees;
    });
    this.#starters = new Starters(root, this.#composer, this.#settings);
    find("#new-chat").addEventListener("click", () => this.#begin());
    find("#show-settings").addEventListener("click", () => this.#showSettings());
    addEventListener("keydown", ({ key }) => key === "Escape" && !root.hidden && stop());
    this.#begin();
  }

  offer(models) {
    this.#settings.offer(models);
  }

  focus() {
    this.#composer.focus();
  }

  restore(storage) {
    this.#settings.restore(storage);
    this.#composer.restore(storage);
  }

  stop() {
    this.#chat?.stopper?.abort();
  }

  /** Withdraws a complaint about an outage once that is over. */
  noteHealth(canServe) {
    // A router's own complaint may hold though the cluster has been ready all along.
    const isBack = canServe && !(this.#couldServe && this.#outage?.cameFromRouter);
    this.#couldServe = canServe;
    if (!(isBack && this.#outage)) return;
    this.#outage = null;
    this.#composer.note("Your last message got no reply. The cluster can take it now.");
  }

  #begin() {
    this.stop();
    this.#chat = { session: newSession(), messages: [], stopper: null };
    this.#root.querySelector("#session").textContent = `Session ${this.#chat.session}`;
    this.#transcript.clear();
    this.#composer.state = "idle";
    this.#starters.reset();
    this.#complain(null);
    this.focus();
  }

  #complain(error) {
    this.#outage = error?.isTemporary ? error : null;
    this.#composer.complain(error?.message ?? "");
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
    // The model reads of the refusal with the next message, so declining costs nothing.
    const decline = (results) => {
      form.lock(true);
      this.#chat.messages.push(...results);
      this.#composer.state = "idle";
      this.#complain(null);
      this.focus();
    };
    const form = new ResultsForm(calls, send, decline);
    this.#transcript.add(form.node);
    open();
  }

  /** If nothing comes of `news`, `takeBack` returns them: a bad one never stays in the history. */
  async #exchange(news, takeBack) {
    const chat = this.#chat;
    const body = this.#request([...chat.messages, ...news], takeBack);
    if (!body) return;
    const reply = new Reply();
    const turn = new ReplyTurn(reply, this.#settings.model, body);
    const failure = await this.#stream(chat, body, turn).catch((error) => error);
    const wasStopped = chat.stopper.signal.aborted;
    if (chat !== this.#chat) return;
    if (failure && !reply.hasOutput) {
      turn.node.remove();
      takeBack();
      if (!wasStopped) return this.#complain(failure);
      return this.#composer.note(stoppedEarly(reply));
    }
    this.#settings.endExample(["tool_choice"]); // an example forces only its own call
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
      this.#complain(error);
      this.#showSettings(true);
      error.field.closest("details")?.setAttribute("open", "");
      error.field.focus();
      error.field.parentNode.scrollIntoView({ block: "nearest" }); // with the findings under it
      return null;
    }
  }

  #stream(chat, body, turn) {
    chat.stopper = new AbortController();
    this.#composer.state = "replying";
    this.#complain(null);
    this.#showSettings(false);
    this.#transcript.add(turn.node);
    const redraw = oncePerFrame(() => this.#transcript.follow(() => turn.draw()));
    return turn.reply.stream(this.#api, body, chat.session, chat.stopper.signal, redraw);
  }
}

/** A prompt is billed from the moment that a worker accepts it, which the headers announce. */
function stoppedEarly({ decode, usage }) {
  if (!decode) return "";
  const size = usage ? ` of ${plural(usage.prompt_tokens, "token")}` : "";
  return `Stopped before the first token. The prompt${size} still counts as usage.`;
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
