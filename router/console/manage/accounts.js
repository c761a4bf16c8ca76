// The accounts page: the limits in force, budgets and spend.

import { el, patch } from "../dom.js";
import { count, plural } from "../format.js";
import { field, input } from "./fields.js";
import { edited } from "./form-dialog.js";
import { Page, matches, rowButton } from "./page.js";
import { budgetCell, isSpent, quotaFields, quotaOf, readQuota } from "./quota.js";

const EXPLANATION =
  "These cover all of the account's keys together. An empty rate follows the cluster file, " +
  "and 0 is no limit.";

export class AccountsPage extends Page {
  #filter = input("filter", { type: "search", placeholder: "Name" });

  constructor(admin) {
    super(admin, "Accounts");
    this.filters.append(field("Filter", this.#filter));
    this.filters.addEventListener("input", () => this.refilter());
  }

  async fetch() {
    return (await this.admin.api.admin("GET", "accounts")).accounts;
  }

  draw() {
    const spent = this.data.filter(isSpent).length;
    const overdrawn = spent && ` · ${count(spent)} with the budget spent`;
    patch(this.summary, plural(this.data.length, "account"), overdrawn);
    const columns = [
      ["Account", ({ name }) => el("span", { class: "name" }, name)],
      ["Budget", budgetCell],
      ["Requests/min", (account) => rateCell(account, "requests_per_minute"), true],
      ["Tokens/min", (account) => rateCell(account, "tokens_per_minute"), true],
      ["Active keys", (account) => count(account.active_keys), true],
    ];
    const change = ({ name }) => rowButton("change", name, "Change", name);
    if (this.admin.canChange) columns.push(["Actions", change, true]);
    const found = this.data.filter((account) =>
      matches(this.#filter.value, account.name, isSpent(account) ? "spent" : ""),
    );
    const none = this.data.length ? "No account matches." : "An account begins with its first key.";
    this.showPageOf(columns, found, none);
  }

  change(name) {
    const find = () => this.data.find((each) => each.name === name);
    const account = find();
    const save = (values) => {
      const body = edited(quotaOf(account), readQuota(values));
      return this.admin.api.admin("PATCH", `accounts/${encodeURIComponent(name)}`, { body });
    };
    this.admin.ask({
      title: `Change ${name}`,
      content: [el("p", {}, EXPLANATION), quotaFields(account, "The cluster file's")],
      action: "Save",
      save,
      done: (changed) => {
        Object.assign(find() ?? account, changed); // the next edit may begin before the next load
        this.announce(`Changed the account ${name}.`);
      },
    });
  }
}

function rateCell(account, name) {
  const rate = account.effective[name];
  if (!rate) return el("span", { class: "unset" }, "No limit");
  return [count(rate), account[name] === null && el("div", { class: "hint" }, "cluster file")];
}
