// The audit log: who changed what, and when. The router pages it.

import { el } from "../dom.js";
import { count, utc } from "../format.js";
import { field, input, readAccount } from "./fields.js";
import { keyCell } from "./keys.js";
import { PAGE_ROWS, Page } from "./page.js";
import { RATES } from "./quota.js";

const ACTIONS = {
  "key.create": "Made a key",
  "key.change": "Changed a key",
  "key.revoke": "Revoked a key",
  "account.change": "Changed an account",
  "queue.change": "Changed the queue",
  "batch.cancel": "Cancelled a batch",
};
const plain = (value) => (value === true ? "yes" : String(value));
const time = (value) => `${utc(value)} UTC`;
/** A field's title, and how its value is shown. Other fields are shown as the router has them. */
const FIELDS = {
  name: ["Name", (name) => `“${name}”`],
  read_only: ["Read-only", plain],
  expires_at: ["Expiry", time],
  budget: ["Budget", ({ amount, period }) => `$${amount} a ${period}`],
  ...Object.fromEntries(Object.entries(RATES).map(([name, title]) => [name, [title, count]])),
};

export class AuditPage extends Page {
  #account = input("account", { placeholder: "All" });
  #cursors = []; // the id of the last change on each page

  constructor(admin) {
    super(admin, "Audit log");
    this.filters.append(field("Account", this.#account));
    this.filters.addEventListener("change", () => this.loadAnew());
  }

  enter() {
    this.index = 0;
    super.enter();
  }

  async fetch() {
    const { index } = this;
    const account = readAccount(this.#account.value.trim());
    const query = { account, limit: PAGE_ROWS, before: this.#cursors[index - 1] };
    return { ...(await this.admin.api.admin("GET", "audit", { query })), index };
  }

  draw() {
    const { changes, has_more: hasMore, index } = this.data;
    this.#cursors[index] = changes.at(-1)?.id;
    const columns = [
      ["When (UTC)", (change) => utc(change.time)],
      ["Who", ({ actor }) => el("span", { class: "name" }, actor)],
      ["Action", ({ action }) => ACTIONS[action] ?? action],
      ["Account", ({ account }) => account && el("span", { class: "name" }, account)],
      ["Key", ({ key_id: id, after }) => id && keyCell({ id, name: after.name })],
      ["What changed", differences],
    ];
    this.showRows(columns, changes, "No change is on record.", hasMore);
  }

  /** Counts from the page in view, since only it says where the next one begins. */
  turn(step) {
    this.index = this.data.index + step;
    this.load();
    this.node.scrollIntoView();
  }
}

function differences({ before, after }) {
  const lines = Object.entries(after).map(([name, value]) => {
    const words = name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
    const [title, show] = FIELDS[name] ?? [words, plain];
    const shown = (own) => (own || own === 0 ? show(own) : own === false ? "no" : "none");
    const line = (...parts) => el("li", {}, el("span", { class: "subject" }, `${title}: `), parts);
    if (!before) return name !== "name" && (value || value === 0) && line(shown(value));
    if (name === "revoked_at") return null; // the action and its time say it
    if (name === "batch") return line(value); // not a change, but what was changed
    const [old, now] = [shown(before[name]), shown(value)];
    return old !== now && line(el("bdi", {}, old), " → ", el("bdi", {}, now));
  });
  return lines.some(Boolean) && el("ul", { class: "changes" }, lines);
}
