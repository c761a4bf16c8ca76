// Asks for a key, and keeps it for as long as the tab is open.

const STORED = "baton-key";

export class SignIn {
  #form;
  #api;

  constructor(form, api, onKey) {
    this.#form = form;
    this.#api = api;
    api.key = withStorage((storage) => storage.getItem(STORED)) ?? "";
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const key = form.elements.key.value.trim();
      if (!/^[!-~]+$/.test(key)) return this.#complain("That has characters that no key has.");
      this.#keep(key);
      onKey();
    });
  }

  get isOpen() {
    return !this.#form.hidden;
  }

  open() {
    this.#complain(this.#api.key && "That key is unknown or revoked.");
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
    withStorage((storage) => (key ? storage.setItem(STORED, key) : storage.removeItem(STORED)));
  }

  #complain(text) {
    this.#form.querySelector(".error").textContent = text;
  }
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // a browser that blocks storage asks again after a reload
  }
}
