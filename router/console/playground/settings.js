// The settings panel, which builds the request body.

import { el, patch } from "../dom.js";
import { BadSetting, JsonField } from "./json-field.js";
import { describe } from "./models.js";
import { checkFormat, checkTools } from "./spelling.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

export class Settings {
  #form;
  #fields;
  #tools;
  #schema;
  #models = [];
  #onModel;
  #storage = null;
  #userValues = {}; // for each field that an example has set, the user's own value

  constructor(form, onModel) {
    this.#form = form;
    this.#fields = form.elements;
    this.#tools = new JsonField(this.#fields.tools, "The list of tools", checkTools);
    this.#schema = new JsonField(this.#fields.schema, "The JSON schema", checkFormat);
    this.#onModel = onModel;
    this.#fields.model.addEventListener("change", () => this.#showModel());
    form.addEventListener("input", ({ target }) => {
      delete this.#userValues[target.name]; // an edit makes the value the user's own
      this.#changed();
    });
    form.addEventListener("submit", (event) => event.preventDefault());
  }

  get model() {
    return this.#models.find((model) => model.name === this.#fields.model.value);
  }

  setModels(models) {
    const chosen = this.#fields.model.value;
    this.#models = models;
    patch(this.#fields.model, models.map(({ name }) => el("option", { value: name }, name)));
    this.#choose(chosen);
  }

  /** Restores the settings from before a reload, and saves them to `storage` from now on. */
  restore(storage) {
    const { values: { model, ...values } = {}, displaced = {} } = storage.load("settings") ?? {};
    this.#choose(model);
    this.#userValues = displaced;
    this.#storage = storage;
    this.#set(values);
  }

  /** Whether the user's own text is in that field. */
  hasOwn(name) {
    return !(name in this.#userValues) && Boolean(this.#fields[name].value.trim());
  }

  beginExample(values) {
    this.endExample();
    for (const name of Object.keys(values)) this.#userValues[name] = this.#get(name);
    this.#set(values);
  }

  /** Restores the user's own values in the fields that an example has set. */
  endExample(names = Object.keys(this.#userValues)) {
    const own = Object.entries(this.#userValues).filter(([name]) => names.includes(name));
    for (const name of names) delete this.#userValues[name];
    this.#set(Object.fromEntries(own));
  }

  /** Throws a `BadSetting` for a field that cannot be sent. */
  request(messages) {
    const { model, system, reasoning } = this.#fields;
    if (!this.model) throw new BadSetting(model, describe(this.model));
    const schema = this.#schema.value;
    const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    const thinking = { type: reasoning.checked ? "enabled" : "disabled" };
    return {
      model: this.model.name,
      messages: [...opening, ...messages],
      ...Object.fromEntries(NUMBERS.map((name) => [name, this.#number(name)])),
      ...this.#toolFields(messages.at(-1).role === "tool"),
      ...(schema && { response_format: { type: "json_schema", json_schema: schema } }),
      ...(this.model.hasReasoning && { thinking }),
    };
  }

  #toolFields(answersCall) {
    const tools = this.#tools.value;
    const choice = this.#fields.tool_choice.value;
    // If a call were still required after a tool result, the model could never answer.
    const tool_choice = answersCall && choice === "required" ? "auto" : choice;
    const parallel_tool_calls = this.#fields.parallel.checked;
    return tools && { tools: [tools].flat(), tool_choice, parallel_tool_calls };
  }

  #number(name) {
    const field = this.#fields[name];
    if (field.validity.valid) return field.value === "" ? undefined : field.valueAsNumber;
    throw new BadSetting(field, `${field.labels[0].textContent}: ${field.validationMessage}`);
  }

  #get(name) {
    const field = this.#fields[name];
    return field[valueKey(field)];
  }

  #set(values) {
    for (const [name, value] of Object.entries(values)) {
      const field = this.#fields[name];
      if (!field) continue; // stored by another version of the console
      field[valueKey(field)] = value;
      if (field.matches(".code")) field.closest("details").open = Boolean(value);
    }
    this.#changed();
  }

  #changed() {
    this.#tools.review();
    this.#schema.review();
    const names = [...this.#fields].map((field) => field.name).filter(Boolean);
    const values = Object.fromEntries(names.map((name) => [name, this.#get(name)]));
    this.#storage?.store("settings", { values, displaced: this.#userValues });
  }

  #choose(name) {
    if (this.#models.some((model) => model.name === name)) this.#fields.model.value = name;
    this.#showModel();
  }

  #showModel() {
    patch(this.#form.querySelector("#model-facts"), describe(this.model));
    this.#fields.reasoning.closest("label").hidden = !this.model?.hasReasoning;
    this.#onModel(this.model);
  }
}

function valueKey(field) {
  return field.type === "checkbox" ? "checked" : "value";
}
