// A modal form. It is built once, so a refresh of the page behind it never touches what is typed.

import { el, patch } from "../dom.js";
import { button, checkDates, showError } from "./fields.js";

const UNSURE = " The change may have been made: look at the list before you try again.";

export class FormDialog {
  #node;
  #form;
  #error = el("p", { class: "error", role: "alert" });
  #isSuspended = false;

  /**
   * `warn` and `save` get the form's values by name. `warn` returns a caution, if they call for
   * one. If `save` throws, the dialog stays open. If not, it closes and `done` gets the result.
   */
  constructor({ title, content, action, tone = "primary", warn = () => "", save, done }) {
    const warning = el("p", { class: "warning", role: "status" });
    const cancel = button("Cancel", () => this.#isSaving || this.#node.close());
    const footer = el("footer", {}, cancel, el("button", { class: tone }, action));
    const parts = [el("h2", {}, title), content, warning, this.#error, footer];
    this.#form = el("form", { autocomplete: "off", novalidate: "" }, parts);
    this.#node = el("dialog", { "aria-label": title }, this.#form);
    const caution = () => patch(warning, warn(this.#values));
    this.#form.addEventListener("input", caution);
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#isSaving) this.#submit(save, done);
    });
    this.#node.addEventListener("cancel", (event) => this.#isSaving && event.preventDefault());
    this.#node.addEventListener("close", () => this.#isSuspended || this.#node.remove());
    caution();
    document.body.append(this.#node);
    this.#node.showModal();
  }

  /** Makes way for the sign-in form, and comes back with what was typed. */
  suspend(isSuspended) {
    if (isSuspended === this.#isSuspended || !this.#node.isConnected) return;
    this.#isSuspended = isSuspended;
    if (isSuspended) return this.#node.close();
    showError(this.#form, this.#error, null);
    this.#node.showModal();
  }

  get #isSaving() {
    return this.#form.ariaBusy === "true";
  }

  get #values() {
    const entries = [...new FormData(this.#form)];
    return Object.fromEntries(entries.map(([name, text]) => [name, text.trim()]));
  }

  async #submit(save, done) {
    let result;
    this.#form.ariaBusy = "true";
    showError(this.#form, this.#error, null);
    try {
      checkDates(this.#form);
      result = await save(this.#values);
    } catch (error) {
      if (error.status === 0) error.message += UNSURE;
      return showError(this.#form, this.#error, error)?.focus();
    } finally {
      this.#form.ariaBusy = null;
    }
    this.#node.close();
    this.#node.remove();
    done(result);
  }
}

/** Only what was edited is sent, so that another admin's change to the rest is not undone. */
export function edited(before, after) {
  const differs = ([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name]);
  return Object.fromEntries(Object.entries(after).filter(differs));
}
