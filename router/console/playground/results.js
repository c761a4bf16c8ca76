// The form in which the user types the results of tool calls.

import { el } from "../dom.js";
import { submitOnEnter } from "./composer.js";

const DECLINED = "The user declined this call.";

export class ResultsForm {
  /** `onResults` and `onDecline` get a message for each call, since every call needs an answer. */
  constructor(calls, onResults, onDecline) {
    const attributes = { class: "code", rows: 2, required: "", spellcheck: false };
    this.fields = calls.map(() => el("textarea", attributes));
    const send = el("button", { class: "primary" }, `Send result${calls.length > 1 ? "s" : ""}`);
    const decline = el("button", { type: "button" }, "Decline");
    this.actions = el("div", { class: "actions" }, decline, send);
    const labels = this.fields.map((field, index) => el("label", {}, title(calls, index), field));
    this.node = el("form", { class: "turn results", autocomplete: "off" }, labels, this.actions);
    this.fields.forEach(submitOnEnter);
    const messages = () =>
      calls.map(({ id }, i) => ({ role: "tool", tool_call_id: id, content: this.fields[i].value }));
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      onResults(messages());
    });
    decline.addEventListener("click", () => {
      for (const field of this.fields) field.value ||= DECLINED;
      onDecline(messages());
    });
  }

  lock(isLocked) {
    this.actions.hidden = isLocked;
    for (const field of this.fields) field.disabled = isLocked;
    if (!isLocked) this.fields[0].focus();
  }
}

function title(calls, index) {
  return `Result of ${calls[index].name}${calls.length > 1 ? ` (call ${index + 1})` : ""}`;
}
