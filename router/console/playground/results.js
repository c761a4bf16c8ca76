// The form in which a person plays the tools.

import { el } from "../dom.js";
import { submitOnEnter } from "./composer.js";

export class ResultsForm {
  /** `onResults` gets a message for each call. */
  constructor(calls, onResults) {
    this.fields = calls.map(() => el("textarea", { class: "code", rows: 2, required: "", spellcheck: false }));
    this.button = el("button", { class: "primary" }, calls.length > 1 ? "Send results" : "Send result");
    const labels = calls.map((call, index) => el("label", {}, title(calls, index), this.fields[index]));
    this.node = el("form", { class: "turn results" }, labels, this.button);
    this.fields.forEach(submitOnEnter);
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      onResults(calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: this.fields[index].value })));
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
