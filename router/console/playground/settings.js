// The settings panel, and the fields of a request that it gives.

import { el, patch } from "../dom.js";
import { describe } from "./models.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

export class BadSetting extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

export class Settings {
  #form;
  #fields;
  #models = [];
  #onModel;

  constructor(form, onModel) {
    this.#form = form;
    this.#fields = form.elements;
    this.#onModel = onModel;
    this.#fields.model.addEventListener("change", () => this.#showModel());
    form.addEventListener("input", () => this.#markUsed());
    form.addEventListener("submit", (event) => event.preventDefault());
  }

  get model() {
    return this.#models.find((model) => model.name === this.#fields.model.value);
  }

  offer(models) {
    const chosen = this.#fields.model.value;
    this.#models = models;
    patch(this.#fields.model, models.map(({ name }) => el("option", { value: name }, name)));
    if (models.some((model) => model.name === chosen)) this.#fields.model.value = chosen;
    this.#showModel();
  }

  preset({ tools, schema }) {
    for (const [name, value] of Object.entries({ tools, schema })) {
      this.#fields[name].value = value ? JSON.stringify(value, null, 2) : "";
      this.#fields[name].closest("details").open = Boolean(value);
    }
    this.#fields.tool_choice.value = tools ? "required" : "auto";
    this.#fields.parallel.checked = !tools; // a small model that must call may never stop calling
    this.#markUsed();
  }

  /** Throws a `BadSetting` for a field that cannot be sent. */
  request(messages) {
    const { system, reasoning } = this.#fields;
    const schema = this.#json("schema", "The JSON schema");
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    return {
      model: this.model.name,
      messages: [...opening, ...messages],
      ...Object.fromEntries(NUMBERS.map((name) => [name, this.#number(name)])),
      ...this.#tools(messages.at(-1).role === "tool"),
      ...(schema && { response_format: { type: "json_schema", json_schema: schema } }),
      ...(this.model.reasons && !reasoning.checked && { reasoning_effort: "none" }),
    };
  }

  #tools(answersCall) {
    const tools = this.#json("tools", "The list of tools");
    const choice = this.#fields.tool_choice.value;
    // A call that was required after each result too would never let the model answer.
    const tool_choice = answersCall && choice === "required" ? "auto" : choice;
    const parallel_tool_calls = this.#fields.parallel.checked;
    return tools && { tools: [tools].flat(), tool_choice, parallel_tool_calls };
  }

  #number(name) {
    const field = this.#fields[name];
    if (field.validity.valid) return field.value === "" ? undefined : field.valueAsNumber;
    throw new BadSetting(field, `${field.labels[0].textContent}: ${field.validationMessage}`);
  }

  #json(name, title) {
    const field = this.#fields[name];
    if (!field.value.trim()) return null;
    let value;
    try {
      value = JSON.parse(field.value);
    } catch (error) {
      throw new BadSetting(field, `${title} is not valid JSON: ${error.message}`);
    }
    if (value && typeof value === "object") return value;
    throw new BadSetting(field, `${title} must start with { or [.`);
  }

  #showModel() {
    patch(this.#form.querySelector("#model-facts"), describe(this.model));
    this.#fields.reasoning.closest("label").hidden = !this.model.reasons;
    this.#onModel(this.model);
  }

  #markUsed() {
    for (const field of [this.#fields.tools, this.#fields.schema]) {
      field.closest("details").classList.toggle("used", Boolean(field.value.trim()));
    }
  }
}
