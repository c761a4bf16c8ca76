// Shows a new key, once.

import { el, patch } from "../dom.js";
import { button, field } from "./fields.js";

/** Resolves when the dialog is dismissed, and the key has left the page. */
export function showSecret({ key, account }, isSignedInWith) {
  const box = el("textarea", { class: "code", rows: 2, readonly: "", spellcheck: "false" }, key);
  const status = el("p", { class: "hint", role: "status" });
  const copy = () => {
    box.select();
    // `navigator.clipboard` is unavailable on plain HTTP.
    patch(status, document.execCommand("copy") ? "Copied." : "Copy the selected text.");
  };
  const title = "Copy the new key";
  const dialog = el(
    "dialog",
    { "aria-label": title, closedby: "none" }, // a stray Escape would lose the key
    el("h2", {}, title),
    el("p", {}, "It is shown only this once. The cluster keeps only its hash."),
    field(`Key for ${account}`, box),
    isSignedInWith && el("p", {}, "The cluster now needs a key, and this tab uses this one."),
    el(
      "footer",
      {},
      status,
      button("Copy", copy, { class: "primary", autofocus: "" }),
      button("Done", () => dialog.close()),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}
