// Examples for an empty conversation. An example asks before it replaces the user's text.

import { patch } from "../dom.js";

const text = { type: "string", maxLength: 40 };
const json = (value) => JSON.stringify(value, null, 2);

function object(properties) {
  const required = Object.keys(properties);
  return { type: "object", properties, required, additionalProperties: false };
}

const EXAMPLES = {
  chat: { prompt: "Explain in three sentences what a cache is.", settings: {} },
  tools: {
    prompt: "What is the weather in Lisbon?",
    settings: {
      tools: json([
        {
          name: "get_weather",
          description: "Get the weather in a city.",
          parameters: object({ city: text }),
        },
      ]),
      tool_choice: "required",
      parallel: false, // a small model that must call may never stop calling
    },
  },
  schema: {
    prompt: "Describe Lisbon in JSON, with its name, country and population.",
    settings: {
      schema: json(
        object({
          name: text,
          country: text,
          population: { type: "integer", minimum: 0, maximum: 1e9 },
        }),
      ),
    },
  },
};

export class Starters {
  #composer;
  #settings;
  #question;
  #asked = null;

  constructor(root, composer, settings) {
    this.#composer = composer;
    this.#settings = settings;
    this.#question = root.querySelector("#replace");
    for (const button of root.querySelectorAll("[data-starter]")) {
      button.addEventListener("click", () => this.#choose(EXAMPLES[button.dataset.starter]));
    }
    const [replace, keep] = this.#question.querySelectorAll("button");
    replace.addEventListener("click", ({ detail: clicks }) => {
      if (clicks < 2) this.#apply(this.#asked); // a double click on an example can land here
    });
    keep.addEventListener("click", () => (this.#question.hidden = true));
  }

  /** Removes whatever an example filled in, unless the user has changed it since. */
  reset() {
    this.#question.hidden = true;
    this.#settings.endExample();
    if (!this.#hasOwnDraft) this.#write("");
  }

  get #hasOwnDraft() {
    const { text } = this.#composer.draft;
    return Boolean(text) && !Object.values(EXAMPLES).some(({ prompt }) => prompt === text);
  }

  #choose(example) {
    const own = ["tools", "schema"].filter(
      (name) => name in example.settings && this.#settings.hasOwn(name),
    );
    if (this.#hasOwnDraft) own.unshift("draft");
    if (!own.length) return this.#apply(example);
    this.#asked = example;
    const question = `This example would replace your ${own.join(" and ")}.`;
    patch(this.#question.querySelector("span"), question);
    this.#question.hidden = false;
    this.#question.scrollIntoView({ block: "nearest" });
  }

  #apply({ prompt, settings }) {
    this.#question.hidden = true;
    this.#settings.beginExample(settings);
    this.#write(prompt);
    this.#composer.focus();
  }

  #write(text) {
    this.#composer.draft = { ...this.#composer.draft, text };
  }
}
