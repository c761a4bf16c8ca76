// The form in which a person plays the tools.

import { el } from "../dom.js";
import { submitOnEnter } from "./composer.js";

export class ResultsForm {
  /** `onResults` gets a message for each call. */
  constructor(calls, onResults) {
    const attributes = { class: "code", rows: 2, required: "", spellcheck: false };
    this.fields = calls.map(() => el("textarea", attributes));
    this.button = el("button", { class: "primary" }, `Send result${calls.length > 1 ? "s" : ""}`);
    const labels = this.fields.map((field, index) => el("label", {}, title(calls, index), field));
    this.node = el("form", { class: "turn results" }, labels, this.button);
    this.fields.forEach(submitOnEnter);
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      const texts = this.fields.map((field) => field.value);
      onResults(texts.map((content, i) => ({ role: "tool", tool_call_id: calls[i].id, content })));
    });
  }

  lock(isLocked) {
    this.button.hidden = isLocked;
    for (const field of this.fields) field.disabled = isLocked;
    if (!isLocked) this.fields[0].focus();
  }
}

function title(calls, index) {
  return `Result of ${calls[index].name}${calls.length > 1 ? ` (call ${index + 1})` : ""}`;
}
