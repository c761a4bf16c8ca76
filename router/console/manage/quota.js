// Rate limits and budgets, which keys and accounts both have: their fields, and their cells.

import { el } from "../dom.js";
import { dollars, utc } from "../format.js";
import { meter } from "../table.js";
import { BadInput, field, input, select } from "./fields.js";

export const RATES = {
  requests_per_minute: "Requests per minute",
  tokens_per_minute: "Tokens per minute",
};
const GROUPED = /^[1-9]\d{0,2}([, ]\d{3})+(\.\d*)?$/; // "1,000", but not a decimal comma's "0,5"

/** `unset` says what an empty rate means. */
export function quotaFields(owner, unset) {
  const look = { inputmode: "numeric", placeholder: unset };
  const rate = ([name, label]) => field(label, input(name, { value: owner[name] ?? "", ...look }));
  const { amount = "", period = "month" } = owner.budget ?? {};
  const budget = input("budget", { value: amount, inputmode: "decimal", placeholder: "None" });
  const periods = select("period", { day: "Each day", month: "Each month" }, period);
  const fields = [field("Budget in USD", budget), field("Budget period (UTC)", periods)];
  return el("div", { class: "pairs" }, Object.entries(RATES).map(rate), fields);
}

/** Reads the values of `quotaFields` into a request's body. */
export function readQuota(values) {
  const rates = Object.keys(RATES).map((name) => {
    const text = readNumber(name, values[name], /^\d{1,15}$/, "a whole number, such as 600");
    return [name, text && Number(text)];
  });
  const money = values.budget.replace(/^\$\s*(?=.)/, "");
  const amount = readNumber("budget", money, /^(\d+\.?\d*|\.\d+)$/, "an amount, such as 49.50");
  return { ...Object.fromEntries(rates), budget: amount && { amount, period: values.period } };
}

/** The quota as `readQuota` gives it when nothing was edited. */
export function quotaOf({ requests_per_minute, tokens_per_minute, budget }) {
  const limit = budget && { amount: budget.amount, period: budget.period };
  return { requests_per_minute, tokens_per_minute, budget: limit };
}

export function isSpent({ budget }) {
  return Boolean(budget) && Number(budget.spent) >= Number(budget.amount);
}

export function budgetCell(owner) {
  if (!owner.budget) return el("span", { class: "unset" }, "None");
  const { spent, amount, period, resets_at: resets } = owner.budget;
  const title = `$${spent} of $${amount}, until ${utc(resets)} UTC`;
  const text = `${dollars(Number(spent))} of ${dollars(Number(amount))} a ${period}`;
  const isOver = isSpent(owner);
  return el(
    "div",
    { class: isOver ? "budget spent" : "budget", title },
    text,
    isOver && el("span", { class: "badge bad" }, "spent"),
    meter(title, isOver ? 1 : spent / amount),
  );
}

function readNumber(name, text, pattern, wanted) {
  const plain = GROUPED.test(text) ? text.replace(/[, ]/g, "") : text;
  if (plain && !pattern.test(plain)) throw new BadInput(name, `Give ${wanted}, or leave it empty.`);
  return plain || null;
}
