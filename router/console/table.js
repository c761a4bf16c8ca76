// Building blocks for the cards that contain tables.

import { el } from "./dom.js";

export function cardHead(title, ...rest) {
  return el("header", {}, el("h3", {}, title), el("p", { class: "hint" }, rest));
}

export function empty(text) {
  return el("p", { class: "empty" }, text);
}

/** The first `textColumns` hold names, and the others numbers. `sections` are a table's bodies. */
export function table(titles, textColumns, ...sections) {
  const heading = (title, index) => el("th", { class: kind(index, textColumns) }, title);
  const head = el("thead", {}, el("tr", {}, titles.map(heading)));
  return el("div", { class: "table" }, el("table", {}, head, sections));
}

export function row(cells, textColumns) {
  const cell = (content, index) => el("td", { class: kind(index, textColumns) }, content);
  return el("tr", {}, cells.map(cell));
}

export function meter(title, ...shares) {
  const width = (share) => `${(100 * share).toFixed(1)}%`;
  const parts = shares.map((share) => el("i", { style: { width: width(share) } }));
  return el("span", { class: "meter", role: "img", title, "aria-label": title }, parts);
}

function kind(index, textColumns) {
  return index < textColumns ? "text" : "number";
}
