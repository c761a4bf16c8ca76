// Asks for a key, and keeps it for as long as the tab is open.

import { load, store } from "./storage.js";

export class SignIn {
  #form;
  #api;
  #onKey;

  constructor(form, api, onKey) {
    this.#form = form;
    this.#api = api;
    this.#onKey = onKey;
    api.key = load("key") ?? "";
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const key = form.elements.key.value.trim();
      if (!/^[!-~]+$/.test(key)) return this.#showError("That has characters that no key has.");
      this.use(key);
    });
  }

  get isOpen() {
    return !this.#form.hidden;
  }

  /** Whether this page's key is still the tab's. */
  get isCurrent() {
    return this.#api.key === (load("key") ?? "");
  }

  /** The first sentence of `refusal` says what is wrong with the key. The rest is for programs. */
  open(refusal) {
    this.#showError(this.#api.key && refusal.split(/(?<=\.) /)[0]);
    this.forget();
    this.#form.hidden = false;
    this.#form.elements.key.select();
  }

  close() {
    this.#form.hidden = true;
    this.#form.reset();
  }

  use(key) {
    this.#keep(key);
    this.#onKey();
  }

  forget() {
    this.#keep("");
  }

  #keep(key) {
    this.#api.key = key;
    store("key", key);
  }

  #showError(text) {
    this.#form.querySelector(".error").textContent = text;
  }
}
