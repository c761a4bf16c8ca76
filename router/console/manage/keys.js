// The keys page: finds keys, and shows their limits and spend.

import { el, patch } from "../dom.js";
import { count, plural, utc } from "../format.js";
import { button, field, input, select } from "./fields.js";
import { OPEN_CLUSTER, changeKeyForm, newKeyForm, revokeKeyForm, scopeOf } from "./key-forms.js";
import { Page, matches, rowButton } from "./page.js";
import { budgetCell, isSpent } from "./quota.js";

const STATUSES = {
  unrevoked: ["Not revoked", (key) => key.status !== "revoked"],
  active: ["Active", (key) => key.status === "active"],
  spent: ["Budget spent", (key) => key.status === "active" && isSpent(key)],
  expired: ["Expired", (key) => key.status === "expired"],
  revoked: ["Revoked", (key) => key.status === "revoked"],
  all: ["All", () => true],
};
const STATUS_TONES = { active: "good", expired: "", revoked: "bad" };

export class KeysPage extends Page {
  #filter = input("filter", { type: "search", placeholder: "Name, id, account or scope" });
  #status = select(
    "status",
    Object.fromEntries(Object.entries(STATUSES).map(([value, [text]]) => [value, text])),
  );
  #new = button("New key", () => this.#create(), { class: "primary" });

  constructor(admin) {
    super(admin, "Keys");
    this.heading.append(this.#new);
    this.filters.append(field("Filter", this.#filter), field("Status", this.#status));
    this.filters.addEventListener("input", () => this.refilter());
  }

  enter() {
    this.#new.hidden = !this.admin.canChange;
    super.enter();
  }

  async fetch() {
    const { keys } = await this.admin.api.admin("GET", "keys");
    return keys.reverse(); // newest first
  }

  draw() {
    const [, hasStatus] = STATUSES[this.#status.value];
    // A leaked key is found by pasting it whole.
    const filter = this.#filter.value.replace(/baton_([0-9a-f]{12})\w*/, "$1");
    const found = this.data.filter(
      (key) => hasStatus(key) && matches(filter, key.name, key.id, key.account, scopeOf(key)),
    );
    const active = this.data.filter((key) => key.status === "active").length;
    patch(this.summary, `${plural(this.data.length, "key")} · ${count(active)} active`);
    const columns = [
      ["Key", (key) => keyCell(key, key.id === this.admin.caller?.key_id)],
      ["Account", (key) => el("span", { class: "name" }, key.account)],
      ["Scope", scopeOf],
      ["Status", statusCell],
      ["Budget", budgetCell],
      ["Requests/min", (key) => rateCell(key.requests_per_minute), true],
      ["Tokens/min", (key) => rateCell(key.tokens_per_minute), true],
    ];
    if (this.admin.canChange) columns.push(["Actions", actions, true]);
    const none = this.data.length ? "No key matches the filter and status." : OPEN_CLUSTER;
    this.showPageOf(columns, found, none);
  }

  change(id) {
    const done = (changed) => {
      Object.assign(this.#key(id), changed); // the next edit may begin before the next load ends
      this.announce(`Changed the key ${changed.name || id}.`);
    };
    this.admin.ask({ ...changeKeyForm(this.admin, this.#key(id), this.data), done });
  }

  revoke(id) {
    const key = this.#key(id);
    const done = ({ cancelled_batches: batches, ...revoked }) => {
      Object.assign(this.#key(id), revoked);
      const cancelled = batches ? ` Unfinished batches cancelled: ${count(batches)}.` : "";
      this.announce(`Revoked the key ${key.name || key.id}.${cancelled}`);
    };
    this.admin.ask({ ...revokeKeyForm(this.admin, key, this.data), done });
  }

  #create() {
    const isFirst = !this.admin.caller.key_id;
    const done = (key) => {
      this.admin.reveal(key, isFirst);
      this.filters.reset(); // so that the new key is in view
      this.index = 0;
      this.announce(`Made the key ${key.name || key.id}.`);
    };
    this.admin.ask({ ...newKeyForm(this.admin, isFirst, this.data ?? []), done });
  }

  #key(id) {
    return this.data.find((key) => key.id === id);
  }
}

export function keyCell({ id, name }, isOwn = false) {
  const own = isOwn && el("span", { class: "badge own" }, "yours");
  return [name && el("span", { class: "name" }, name), el("code", {}, id), own];
}

function statusCell({ status, created_at: created, expires_at: expires, revoked_at: revoked }) {
  const end = revoked ?? expires;
  const when = end && `${status === "active" ? "until " : ""}${utc(end).slice(0, 16)} UTC`;
  const title = `Made ${utc(created)} UTC`;
  const badge = el("span", { class: `badge ${STATUS_TONES[status]}`, title }, status);
  return [badge, when && el("div", { class: "hint" }, when)];
}

function rateCell(rate) {
  return rate ? count(rate) : el("span", { class: "unset" }, "None");
}

function actions({ id, name, status }) {
  if (status === "revoked") return null;
  const subject = name || id;
  return [rowButton("change", id, "Change", subject), rowButton("revoke", id, "Revoke", subject)];
}
