// Labelled form fields, and errors that show beside the field at fault.

import { el } from "../dom.js";

const ACCOUNT_NAME = /^[A-Za-z0-9][\w.-]{0,63}$/;

let lastId = 0;

/** Input that is refused before it is sent. Like an ApiError, it names its `field`. */
export class BadInput extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

export function input(name, attributes = {}) {
  return el("input", { name, autocapitalize: "off", spellcheck: "false", ...attributes });
}

/** `choices` maps each value to its text. */
export function select(name, choices, chosen = Object.keys(choices)[0]) {
  const options = Object.entries(choices).map(([value, text]) => el("option", { value }, text));
  return Object.assign(el("select", { name }, options), { value: chosen });
}

export function field(label, control, hint) {
  const id = `field-${++lastId}`;
  control.id = id;
  control.setAttribute("aria-describedby", `${id}-notes`);
  const notes = [el("p", { class: "error" }), hint && el("p", { class: "hint" }, hint)];
  const parts = [el("label", { for: id }, label), control, el("div", { id: `${id}-notes` }, notes)];
  return el("div", { class: "field" }, parts);
}

export function button(text, onClick, attributes = {}) {
  const node = el("button", { type: "button", ...attributes }, text);
  node.addEventListener("click", onClick);
  return node;
}

/** The router's own complaint quotes a regular expression. */
export function readAccount(name) {
  if (!name || ACCOUNT_NAME.test(name)) return name;
  const rule = "Use up to 64 letters, digits, _, . and -, and begin with a letter or digit.";
  throw new BadInput("account", rule);
}

/** A date that is half typed has an empty value, which would pass for no date. */
export function checkDates(form) {
  const bad = [...form.elements].find((control) => !control.validity.valid);
  if (bad) throw new BadInput(bad.name, bad.validationMessage);
}

/** Shows `error` beside its field, or else in `general`. Null clears both. Returns the field. */
export function showError(form, general, error) {
  const faulty = form.elements.namedItem(error?.field?.split(".")[0] ?? "");
  for (const control of form.querySelectorAll(".field > [name]")) {
    control.ariaInvalid = control === faulty ? "true" : null;
    const note = control.parentNode.querySelector(".error");
    note.textContent = control === faulty ? complaint(error) : "";
  }
  general.textContent = faulty ? "" : (error?.message ?? "");
  return faulty;
}

/** Beside its field, the router's message need not name the field. */
function complaint({ message }) {
  const text = message.replace(/^Invalid `.*?`: /, "").replaceAll("`", "");
  return text[0].toUpperCase() + text.slice(1);
}
