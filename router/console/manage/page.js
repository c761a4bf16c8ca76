// What every admin page has: a heading, filters, and a table that is kept fresh.

import { el, patch } from "../dom.js";
import { count } from "../format.js";
import { empty, row, table } from "../table.js";
import { button, checkDates, showError } from "./fields.js";

export const PAGE_ROWS = 50;
const REFRESH_MS = 10000;
const REST_PER_LOAD = 20; // a slow report is repeated less often, to spare the database

/** A subclass has `fetch()`, whose result becomes `data`, and `draw()`, which shows it. */
export class Page {
  data = null;
  index = 0; // of the page of rows
  summary = el("p", {});
  filters = el("form", { class: "filters", role: "search", autocomplete: "off" });
  #error = el("p", { class: "error", role: "alert" });
  #notice = el("p", { class: "done", role: "status", tabindex: -1 });
  #rows = el("div", {}, empty("Loading…"));
  #range = el("span", { class: "hint", role: "status" });
  #previous = button("Previous", () => this.turn(-1));
  #next = button("Next", () => this.turn(1));
  #pager = el("footer", { hidden: "" }, this.#range, this.#previous, this.#next);
  #due = 0;
  #loads = 0;

  constructor(admin, title) {
    this.admin = admin;
    this.heading = el("div", { class: "heading" }, el("h2", {}, title), this.summary);
    const card = el("div", { class: "card" }, this.#rows, this.#pager);
    const parts = [this.heading, this.filters, this.#error, this.#notice, card];
    this.node = el("section", { class: "overview", "aria-label": title }, parts);
    this.filters.addEventListener("submit", (event) => event.preventDefault());
    // A refresh reuses the rows' nodes, so their buttons have no listeners of their own.
    this.#rows.addEventListener("click", ({ target }) => {
      if (target.dataset.action) this[target.dataset.action](target.dataset.id);
    });
  }

  enter() {
    patch(this.#notice);
    this.load();
  }

  poll() {
    if (!document.hidden && performance.now() >= this.#due) this.load();
  }

  /** If this fails, the old rows stay, dimmed. */
  async load() {
    const [own, began] = [++this.#loads, performance.now()];
    this.#due = Infinity;
    const result = await this.#fetchChecked().catch((error) => error);
    if (own !== this.#loads) return;
    const error = result instanceof Error ? result : null;
    const rest = Math.max(REFRESH_MS, (performance.now() - began) * REST_PER_LOAD);
    this.#due = error?.isTemporary ? 0 : performance.now() + rest;
    this.showError(error);
    this.node.classList.toggle("stale", Boolean(error));
    if (error && !this.data) this.showRows([], [], "Nothing could be loaded.");
    if (error) return;
    this.data = result;
    this.draw();
  }

  /** Loads after a change of query, when the old rows no longer apply. */
  loadAnew() {
    this.data = null;
    this.index = 0;
    patch(this.summary);
    this.showRows([], [], "Loading…");
    this.load();
  }

  /** Filters the rows that are loaded. */
  refilter() {
    this.index = 0;
    if (this.data) this.draw();
  }

  turn(step) {
    this.index += step;
    this.draw();
    this.node.scrollIntoView();
  }

  showError(error) {
    showError(this.filters, this.#error, error);
  }

  /** Reports a change. If it took away the button that had the focus, the report gets it. */
  announce(text) {
    patch(this.#notice, text);
    if (this.data) this.draw();
    if (document.activeElement === document.body) this.#notice.focus({ preventScroll: true });
    this.load();
  }

  /** Shows one page of `items`, so that the cost of drawing does not grow with their number. */
  showPageOf(columns, items, none) {
    this.index = Math.max(0, Math.min(this.index, Math.ceil(items.length / PAGE_ROWS) - 1));
    const end = (this.index + 1) * PAGE_ROWS;
    const shown = items.slice(end - PAGE_ROWS, end);
    this.showRows(columns, shown, none, end < items.length, ` of ${count(items.length)}`);
  }

  /** A column is a title, a function from an item to its cell, and whether that is a number. */
  showRows(columns, items, none, hasMore = false, ofAll = "") {
    const first = this.index * PAGE_ROWS;
    patch(this.#rows, items.length ? listing(columns, items) : empty(none));
    patch(this.#range, `${count(first + 1)}–${count(first + items.length)}${ofAll}`);
    this.#previous.disabled = !this.index;
    this.#next.disabled = !hasMore;
    this.#pager.hidden = !items.length || !(this.index || hasMore);
  }

  async #fetchChecked() {
    checkDates(this.filters);
    return this.fetch();
  }
}

/** A button that calls the page's method `action` with `id`. */
export function rowButton(action, id, text, subject) {
  const label = `${text} ${subject}`;
  return el("button", { "data-action": action, "data-id": id, "aria-label": label }, text);
}

/** Whether `texts` contain each word of `filter`, in any case. */
export function matches(filter, ...texts) {
  const text = texts.join(" ").toLowerCase();
  const words = filter.toLowerCase().split(/\s+/);
  return words.every((word) => text.includes(word));
}

function listing(columns, items) {
  const titles = columns.map(([title]) => title);
  const textColumns = columns.filter(([, , isNumber]) => !isNumber).length;
  const rows = items.map((item) => {
    const line = row(columns.map(([, cell]) => cell(item)), textColumns);
    // A narrow screen has no room for a header row, and names each cell instead.
    titles.forEach((title, index) => (line.cells[index].dataset.title = title));
    return line;
  });
  return table(titles, textColumns, el("tbody", {}, rows));
}
