// The usage page: tokens and cost over a range of days, summed one way or another.

import { el, patch } from "../dom.js";
import { count, dollars, percent, plural } from "../format.js";
import { BadInput, button, checkDates, field, input, readAccount, select } from "./fields.js";
import { keyCell } from "./keys.js";
import { Page } from "./page.js";

const GROUPS = { account: "Account", key: "Key", model: "Model", day: "Day" };
const DAYS = { min: "2000-01-01", max: "9999-12-31" }; // so a half-typed year loads nothing
const SUMS = ["requests", "input_tokens", "cached_tokens", "output_tokens", "cost"];

export class UsagePage extends Page {
  constructor(admin) {
    super(admin, "Usage");
    const today = new Date().toISOString().slice(0, 10);
    const day = (name, value) => input(name, { type: "date", value, ...DAYS });
    this.heading.append(button("Download CSV", () => this.#download()));
    this.filters.append(
      field("Account", input("account", { placeholder: "All" })),
      field("By", select("by", GROUPS)),
      field("From (UTC)", day("since", `${today.slice(0, 8)}01`)),
      field("Through", day("until", "")),
    );
    this.filters.addEventListener("change", () => this.loadAnew());
  }

  async fetch() {
    const { api } = this.admin;
    const by = this.filters.elements.by.value;
    const [{ usage, total }, { keys }] = await Promise.all([
      api.admin("GET", "usage", { query: this.#query }),
      by === "key" ? api.admin("GET", "keys") : { keys: [] },
    ]);
    const names = new Map(keys.map(({ id, name }) => [id, name]));
    return { by, total, names, rows: summed(usage, by) };
  }

  draw() {
    const { by, total, names, rows } = this.data;
    const [cost, saved] = [total.cost, total.saved].map((amount) => dollars(Number(amount)));
    const requests = plural(total.requests, "request");
    patch(this.summary, `${requests} · ${cost}, and caching saved ${saved}`);
    const name = (part) => [GROUPS[part], (sums) => el("span", { class: "name" }, sums[part])];
    const key = ({ key: id }) =>
      id ? keyCell({ id, name: names.get(id) }) : el("span", { class: "unset" }, "No key recorded");
    const columns = [
      ...(by === "key" ? [["Key", key], name("account")] : [name(by)]),
      ["Requests", (sums) => count(sums.requests), true],
      ["Input tokens", (sums) => count(sums.input_tokens), true],
      ["Cached", (sums) => percent(sums.cached_tokens / sums.input_tokens), true],
      ["Output tokens", (sums) => count(sums.output_tokens), true],
      ["Cost", (sums) => dollars(sums.cost), true],
    ];
    this.showPageOf(columns, rows, "No usage matches.");
  }

  get #query() {
    const { account, by, since, until } = Object.fromEntries(new FormData(this.filters));
    if (until && until < since) throw new BadInput("until", "This is before the first day.");
    return { account: readAccount(account.trim()), since, until, group_by: by === "key" && by };
  }

  /** The route needs the key in a header, so a plain link cannot fetch it. */
  async #download() {
    try {
      checkDates(this.filters);
      const query = { ...this.#query, format: "csv" };
      const href = URL.createObjectURL(await this.admin.api.admin("GET", "usage", { query }));
      const parts = ["usage", query.account, query.group_by && "by-key", query.since, query.until];
      el("a", { href, download: `${parts.filter(Boolean).join("_")}.csv` }).click();
      URL.revokeObjectURL(href);
      this.showError(null);
    } catch (error) {
      this.showError(error);
    }
  }
}

/** Days come newest first, and the rest by cost. Usage without a key is kept apart by account. */
function summed(lines, by) {
  const groups = Map.groupBy(lines, (line) => line[by] ?? ` ${line.account}`);
  const rows = [...groups.values()].map((own) => {
    const total = (name) => own.reduce((sum, line) => sum + Number(line[name]), 0);
    return { ...own[0], ...Object.fromEntries(SUMS.map((name) => [name, total(name)])) };
  });
  if (by === "day") return rows.sort((a, b) => b.day.localeCompare(a.day));
  return rows.sort((a, b) => b.cost - a.cost || b.requests - a.requests);
}
