// The box in which a message is written.

import { Attachments } from "./attachments.js";

export class Composer {
  #form;
  #fields;
  #attachments;
  #state;

  constructor(form, onSend, onStop) {
    this.#form = form;
    this.#fields = form.elements;
    this.#attachments = new Attachments(form.querySelector(".attachments"));
    this.#fields.stop.addEventListener("click", onStop);
    submitOnEnter(this.#fields.text);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#state === "idle" && !this.isEmpty) onSend(this.draft);
    });
    this.#takeFiles();
    this.state = "idle";
  }

  /** "idle", "replying", or "calling" while tool results are awaited. */
  set state(state) {
    const { text, send, stop } = this.#fields;
    this.#state = state;
    send.hidden = state === "replying";
    stop.hidden = !send.hidden;
    text.disabled = send.disabled = state === "calling";
    text.placeholder = state === "calling" ? "The model awaits a result" : "Write a message";
  }

  get draft() {
    return { text: this.#fields.text.value.trim(), images: this.#attachments.images };
  }

  set draft({ text = "", images = [] }) {
    this.#fields.text.value = text;
    this.#attachments.images = images;
  }

  get isEmpty() {
    return !this.draft.text && !this.draft.images.length;
  }

  set takesImages(takesImages) {
    this.#fields.attach.hidden = !takesImages;
  }

  complain(text) {
    this.#form.querySelector(".error").textContent = text;
  }

  focus() {
    this.#fields.text.focus();
  }

  #takeFiles() {
    const { attach, files, text } = this.#fields;
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", async () => {
      await this.#attach([...files.files]);
      files.value = ""; // or the same file could not be chosen again
    });
    const take = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    text.addEventListener("paste", (event) => take(event, event.clipboardData));
    this.#form.addEventListener("drop", (event) => take(event, event.dataTransfer));
    this.#form.addEventListener("dragover", (event) => event.preventDefault());
  }

  async #attach(files) {
    if (this.#fields.attach.hidden) return this.complain("This model does not take images.");
    this.complain("");
    for (const file of files) {
      await this.#attachments.add(file).catch((error) => this.complain(error.message));
    }
  }
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
