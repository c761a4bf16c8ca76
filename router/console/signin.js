// Asks for a key, and keeps it for as long as the tab is open.

import { load, store } from "./storage.js";

export class SignIn {
  #form;
  #api;

  constructor(form, api, onKey) {
    this.#form = form;
    this.#api = api;
    api.key = load("key") ?? "";
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const key = form.elements.key.value.trim();
      if (!/^[!-~]+$/.test(key)) return this.#showError("That has characters that no key has.");
      this.#keep(key);
      onKey();
    });
  }

  get isOpen() {
    return !this.#form.hidden;
  }

  /** Whether this page's key is still the tab's. */
  get isCurrent() {
    return this.#api.key === (load("key") ?? "");
  }

  open() {
    this.#showError(this.#api.key && "That key is unknown or revoked.");
    this.forget();
    this.#form.hidden = false;
    this.#form.elements.key.select();
  }

  close() {
    this.#form.hidden = true;
    this.#form.reset();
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
