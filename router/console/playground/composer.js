// The message input box.

import { Attachments } from "./attachments.js";

const STORED_IMAGE_CHARACTERS = 2e6; // a tab may store as little as 2.5 million

export class Composer {
  #form;
  #fields;
  #attachments;
  #state;
  #storage = null;

  constructor(form, onSend, onStop) {
    this.#form = form;
    this.#fields = form.elements;
    const list = form.querySelector(".attachments");
    this.#attachments = new Attachments(list, () => this.#storeImages());
    this.#fields.stop.addEventListener("click", onStop);
    this.#fields.text.addEventListener("input", () => this.#storeText());
    submitOnEnter(this.#fields.text);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#state === "idle" && !this.isEmpty) onSend(this.draft);
    });
    this.#takeFiles();
    this.state = "idle";
  }

  /** Restores the draft from before a reload, and saves it to `storage` from now on. */
  restore(storage) {
    const images = storage.load("images") ?? [];
    const lost = images.filter((image) => !image.url).map((image) => image.name);
    this.draft = { text: storage.load("draft") ?? "", images: images.filter(({ url }) => url) };
    if (lost.length) this.note(`Too large to keep over a reload: ${lost.join(", ")}.`);
    this.#storage = storage;
    this.#storeImages();
  }

  /**
   * "idle", "replying", or "calling" while tool results are awaited. Send and Stop never take
   * each other's place, so the second click of a double click cannot hit the other one.
   */
  set state(state) {
    const { text, send, stop } = this.#fields;
    this.#state = state;
    stop.hidden = state !== "replying";
    send.disabled = state !== "idle";
    text.disabled = state === "calling";
    text.placeholder = text.disabled ? "Give a result, or decline the call" : "Write a message";
  }

  get draft() {
    return { text: this.#fields.text.value.trim(), images: this.#attachments.images };
  }

  set draft({ text = "", images = [] }) {
    this.#fields.text.value = text;
    this.#storeText();
    this.#attachments.images = images;
  }

  get isEmpty() {
    return !this.draft.text && !this.draft.images.length;
  }

  set takesImages(takesImages) {
    this.#fields.attach.hidden = !takesImages;
  }

  /** An error or a note replaces whichever of the two was showing. */
  showError(text) {
    this.#show(text, "");
  }

  note(text) {
    this.#show("", text);
  }

  focus() {
    this.#fields.text.focus();
  }

  #show(error, note) {
    this.#form.querySelector(".error").textContent = error;
    this.#form.querySelector(".note").textContent = note;
  }

  #storeText() {
    this.#storage?.store("draft", this.#fields.text.value);
  }

  /** Keeps only the name of an image that does not fit, so that its loss can be reported. */
  #storeImages() {
    let room = STORED_IMAGE_CHARACTERS;
    const fitted = ({ name, url }) => {
      if (url.length > room) return { name };
      room -= url.length;
      return { name, url };
    };
    this.#storage?.store("images", this.#attachments.images.map(fitted));
  }

  #takeFiles() {
    const { attach, files, text } = this.#fields;
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", async () => {
      await this.#attach([...files.files]);
      files.value = ""; // or the same file could not be chosen again
    });
    text.addEventListener("paste", (event) => {
      if (!event.clipboardData.files.length) return;
      event.preventDefault();
      this.#attach([...event.clipboardData.files]);
    });
    // The browser would open a file or link that is dropped anywhere on the page.
    const takeOver = (event) => {
      const isText = !event.dataTransfer.types.includes("Files");
      if (!(isText && event.target.matches?.(":read-write"))) event.preventDefault();
    };
    addEventListener("dragover", takeOver);
    addEventListener("drop", (event) => {
      takeOver(event);
      const dropped = [...event.dataTransfer.files];
      if (dropped.length && !this.#form.closest("[hidden]")) this.#attach(dropped);
    });
  }

  async #attach(files) {
    if (this.#fields.attach.hidden) return this.showError("This model does not take images.");
    this.showError("");
    for (const file of files) {
      await this.#attachments.add(file).catch((error) => this.showError(error.message));
    }
  }
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) field.form.requestSubmit(); // holding Enter on Stop must not send
  });
}
