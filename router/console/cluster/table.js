// The parts that the cards with tables share.

import { el } from "../dom.js";

export function cardHead(title, ...rest) {
  return el("header", {}, el("h3", {}, title), el("p", { class: "hint" }, rest));
}

export function empty(text) {
  return el("p", { class: "empty" }, text);
}

/** The first `textColumns` hold names, and the others numbers. `sections` are a table's bodies. */
export function table(titles, textColumns, ...sections) {
  const head = titles.map((title, index) => el("th", { scope: "col", class: kind(index, textColumns) }, title));
  return el("div", { class: "table" }, el("table", {}, el("thead", {}, el("tr", {}, head)), sections));
}

export function row(cells, textColumns) {
  return el("tr", {}, cells.map((cell, index) => el("td", { class: kind(index, textColumns) }, cell)));
}

function kind(index, textColumns) {
  return index < textColumns ? "text" : "number";
}
