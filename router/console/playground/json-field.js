// A setting that holds JSON, with the spelling mistakes in it listed underneath.

import { el, patch } from "../dom.js";

const MAX_SHOWN = 5;

export class BadSetting extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

export class JsonField {
  #field;
  #title;
  #check;
  #panel;
  #override;
  #typos = [];

  /** `check` returns the findings for a parsed value. */
  constructor(field, title, check) {
    this.#field = field;
    this.#title = title;
    this.#check = check;
    this.#panel = field.parentNode.querySelector(".spelling");
    this.#override = this.#panel.querySelector("input");
  }

  /** Null if the field is empty. Throws a `BadSetting` for invalid JSON or an unconfirmed typo. */
  get value() {
    const value = this.#parse();
    if (!this.#typos.length || this.#override.checked) return value;
    throw new BadSetting(this.#field, `${this.#title} looks misspelt. ${this.#typos[0]}`);
  }

  /** Call it whenever the text may have changed. */
  review() {
    const findings = this.#findings().sort((a, b) => b.isTypo - a.isTypo);
    const typos = findings.filter(({ isTypo }) => isTypo).map(({ text }) => text);
    // The user's override applies only to the typos that were listed when it was ticked.
    if (typos.join() !== this.#typos.join()) this.#override.checked = false;
    this.#typos = typos;
    const lines = findings.slice(0, MAX_SHOWN).map(({ text }) => text);
    if (findings.length > MAX_SHOWN) lines.push(`And ${findings.length - MAX_SHOWN} more.`);
    patch(this.#panel.querySelector("ul"), lines.map((line) => el("li", {}, line)));
    this.#panel.hidden = !lines.length;
    this.#override.closest("label").hidden = !typos.length;
    this.#field.closest("details").classList.toggle("used", Boolean(this.#field.value.trim()));
  }

  #findings() {
    try {
      return this.#check(this.#parse());
    } catch (error) {
      if (error instanceof BadSetting) return []; // half-typed JSON is reported on sending
      throw error;
    }
  }

  #parse() {
    if (!this.#field.value.trim()) return null;
    let value;
    try {
      value = JSON.parse(this.#field.value);
    } catch (error) {
      throw new BadSetting(this.#field, `${this.#title} is not valid JSON: ${error.message}`);
    }
    if (value && typeof value === "object") return value;
    throw new BadSetting(this.#field, `${this.#title} must start with { or [.`);
  }
}
