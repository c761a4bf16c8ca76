// The models, with their abilities and prices, from the catalog.

import { compact, dollars } from "../format.js";

export async function fetchModels(api, account) {
  const path = `client/v4/accounts/${encodeURIComponent(account)}/ai/models/search?per_page=1000`;
  return (await api.get(path)).result.map(readEntry);
}

export function describe(model) {
  const facts = [`${compact(model.context)} context`, model.reasons && "reasoning", model.sees && "images"];
  const { price } = model;
  const rates = price && `${dollars(price.input)} in, ${dollars(price.cached)} cached, ${dollars(price.output)} out`;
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
    reasons: facts.reasoning === "true",
    sees: facts.vision === "true",
    price: facts.price && { input: rate("input"), cached: rate("cached input"), output: rate("output") },
  };
}
