// Reads the model catalog, with each model's capabilities and prices.

import { count } from "../format.js";

const PRICE_DIGITS = { minimumFractionDigits: 2, maximumFractionDigits: 12 };

export async function fetchModels(api, account) {
  const path = `client/v4/accounts/${encodeURIComponent(account)}/ai/models/search?per_page=1000`;
  return (await api.get(path)).result.map(readEntry);
}

export function describe(model) {
  if (!model) return "No model is open to this account.";
  const abilities = [model.hasReasoning && "reasoning", model.hasVision && "images"];
  const facts = [`Context of ${count(model.context)}`, ...abilities];
  const { price } = model;
  const rate = (kind) => `$${price[kind].toLocaleString("en", PRICE_DIGITS)}`;
  const rates = price && `${rate("input")} in, ${rate("cached")} cached, ${rate("output")} out`;
  return facts.filter(Boolean).join(" · ") + (price ? `\n${rates} per 1M` : "");
}

/** In dollars, or null for a model without a price. */
export function costOf({ price }, usage) {
  if (!price) return null;
  const cached = usage.prompt_tokens_details.cached_tokens;
  const input = (usage.prompt_tokens - cached) * price.input + cached * price.cached;
  return (input + usage.completion_tokens * price.output) / 1e6;
}

function readEntry({ name, properties }) {
  const facts = Object.fromEntries(properties.map((entry) => [entry.property_id, entry.value]));
  const rate = (kind) => facts.price.find((entry) => entry.unit === `per M ${kind} tokens`).price;
  return {
    name,
    context: Number(facts.context_window),
    hasReasoning: facts.reasoning === "true",
    hasVision: facts.vision === "true",
    price: facts.price && {
      input: rate("input"),
      cached: rate("cached input"),
      output: rate("output"),
    },
  };
}
