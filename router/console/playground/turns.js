// How the turns of a conversation look.

import { el, patch } from "../dom.js";
import { compact, count, dollars, duration } from "../format.js";
import { costOf } from "./models.js";

export function userTurn({ text, images }) {
  const pictures = images.map(({ url, name }) => el("img", { src: url, alt: name }));
  const words = text && el("p", { dir: "auto" }, text);
  return el("article", { class: "turn user", "aria-label": "You" }, pictures, words);
}

export class ReplyTurn {
  #thoughts = el("p", { dir: "auto" });
  #reasoning = el("details", { class: "reasoning", open: "" }, el("summary", {}, "Reasoning"));
  #body = el("div", { class: "said" });
  node = el("article", { class: "turn reply", "aria-label": "Reply", "aria-busy": true });

  constructor(reply, model, isJson) {
    Object.assign(this, { reply, model, isJson });
    this.#reasoning.append(this.#thoughts);
    this.node.append(this.#reasoning, this.#body);
    this.draw();
  }

  draw() {
    const { reasoning, content, calls } = this.reply;
    this.#reasoning.hidden = !reasoning;
    patch(this.#thoughts, reasoning.trim());
    const answer = this.isJson ? content && el("pre", {}, content) : prose(content);
    patch(this.#body, answer, calls.map(callCard));
  }

  /** `remark` says why it ended early, if it did. */
  end(remark) {
    this.draw();
    this.node.ariaBusy = false;
    remark ??= this.reply.finish === "length" ? "Cut off at the token limit." : null;
    remark ??= this.reply.hasOutput ? null : "The reply was empty.";
    if (remark) this.node.append(el("p", { class: "remark" }, remark));
    this.node.append(figures(this.reply, this.model));
  }
}

/** Fenced code is set apart. Nothing else in a reply is interpreted. */
function prose(text) {
  return text.split(/^```[\w+#.-]*[ \t]*$/m).map((part, index) => {
    const lines = part.replace(/^\n+/, "").trimEnd();
    return lines && (index % 2 ? el("pre", {}, lines) : el("p", { dir: "auto" }, lines));
  });
}

function callCard(call) {
  const header = el("header", {}, "Calls ", el("b", {}, call.name));
  return el("div", { class: "call" }, header, el("pre", {}, call.arguments));
}

function figures(reply, model) {
  const { usage, ttft, speed } = reply;
  const cost = usage && costOf(model, usage);
  const cached = usage?.prompt_tokens_details.cached_tokens;
  const entries = [
    ["First token", duration(ttft)],
    Number.isFinite(speed) && ["Speed", `${compact(speed)} tok/s`],
    usage && ["Cached", `${count(cached)} of ${count(usage.prompt_tokens)}`],
    usage && ["Output", count(usage.completion_tokens)],
    usage && ["Cost", cost === null ? "no price" : dollars(cost)],
    ["Prefill", reply.prefill, "prefill"],
    ["Decode", reply.decode, "decode"],
  ];
  const show = ([name, value, role = ""]) =>
    el("div", { class: role }, el("dt", {}, name), el("dd", {}, value));
  return el("dl", { class: "figures" }, entries.filter(Boolean).map(show));
}
