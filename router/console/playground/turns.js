// Renders the turns of a conversation.

import { el, patch } from "../dom.js";
import { compact, count, dollars, duration } from "../format.js";
import { costOf } from "./models.js";

export function userTurn({ text, images }) {
  const imgs = images.map(({ url, name }) => el("img", { src: url, alt: name }));
  const words = text && el("p", { dir: "auto" }, text);
  return el("article", { class: "turn user", "aria-label": "You" }, imgs, words);
}

export class ReplyTurn {
  #thoughts = el("p", { dir: "auto" });
  #reasoning = el("details", { class: "reasoning", open: "" }, el("summary", {}, "Reasoning"));
  #body = el("div", { class: "said" });
  #unenforced = el("div", { class: "unenforced" });
  node = el("article", { class: "turn reply", "aria-label": "Reply", "aria-busy": true });

  constructor(reply, model, request) {
    Object.assign(this, { reply, model, tools: request.tools });
    this.isJson = Boolean(request.response_format);
    this.#reasoning.append(this.#thoughts);
    this.node.append(this.#reasoning, this.#body, this.#unenforced);
    this.draw();
  }

  draw() {
    const { reasoning, content, calls, unenforced } = this.reply;
    this.#reasoning.hidden = !reasoning;
    patch(this.#thoughts, reasoning.trim());
    const answer = this.isJson ? content && el("pre", {}, content) : prose(content);
    patch(this.#body, answer, calls.map(callCard));
    this.#unenforced.hidden = !unenforced.length;
    patch(this.#unenforced, unenforced.length && unenforcedNote(unenforced, this.tools));
  }

  /** `remark` says why the reply ended early, if it did. */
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

function unenforcedNote(places, tools) {
  const items = places.map((place) => el("li", {}, describePlace(place, tools)));
  const lead = "These rules were not enforced, so the reply may break them:";
  return [el("p", {}, lead), el("ul", {}, items)];
}

/** Rewords the server's path into the request body, which the user has never seen. */
function describePlace(place, tools) {
  if (place === "...") return "And more";
  const [, index, inTool] = place.match(/^tools\[(\d+)\](?:\.function)?\.?(.*)$/s) ?? [];
  const tool = tools?.[index];
  if (tool) return [`In the tool ${(tool.function ?? tool).name}: `, el("code", {}, inTool)];
  const inSchema = place.replace(/^response_format\.json_schema\./, "");
  return [inSchema !== place && "In the JSON schema: ", el("code", {}, inSchema)];
}

function figures(reply, model) {
  const { usage, ttft, speed } = reply;
  const cost = usage && costOf(model, usage);
  const charge = cost === null ? "no price" : reply.isFree ? "not billed" : dollars(cost);
  const cached = usage?.prompt_tokens_details.cached_tokens;
  const entries = [
    ["First token", duration(ttft)],
    Number.isFinite(speed) && ["Speed", `${compact(speed)} tok/s`],
    usage && ["Cached", `${count(cached)} of ${count(usage.prompt_tokens)}`],
    usage && ["Output", count(usage.completion_tokens)],
    usage && ["Cost", charge],
    ["Prefill", reply.prefill, "prefill"],
    ["Decode", reply.decode, "decode"],
  ];
  const show = ([name, value, role = ""]) =>
    el("div", { class: role }, el("dt", {}, name), el("dd", {}, value));
  return el("dl", { class: "figures" }, entries.filter(Boolean).map(show));
}
