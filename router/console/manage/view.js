// The admin pages: shows one of them, and holds what they share.

import { AccountsPage } from "./accounts.js";
import { AuditPage } from "./audit.js";
import { FormDialog } from "./form-dialog.js";
import { KeysPage } from "./keys.js";
import { showSecret } from "./secret.js";
import { UsagePage } from "./usage.js";

export class AdminView {
  caller = null; // from /account, or null while the console is locked
  secretDismissed = Promise.resolve();
  #root;
  #signIn;
  #pages;
  #current;
  #dialog;

  constructor(root, api, signIn) {
    this.#root = root;
    this.#signIn = signIn;
    this.api = api;
    this.#pages = new Map([
      ["keys", new KeysPage(this)],
      ["accounts", new AccountsPage(this)],
      ["usage", new UsagePage(this)],
      ["audit", new AuditPage(this)],
    ]);
  }

  get canChange() {
    return Boolean(this.caller?.is_admin);
  }

  /** Called on every poll. Only the page in view is kept fresh. */
  show(view, caller) {
    const page = this.#pages.get(view);
    this.caller = caller;
    this.#root.hidden = !page;
    this.#dialog?.suspend(!caller);
    if (page === this.#current) return page?.poll();
    this.#current = page;
    if (!page) return;
    this.#root.replaceChildren(page.node);
    page.enter();
  }

  /** Opens a `FormDialog`. */
  ask(options) {
    this.#dialog = new FormDialog(options);
  }

  /** The first key closes an open cluster, so the tab goes on with that key. */
  reveal(key, isFirst) {
    this.secretDismissed = showSecret(key, isFirst);
    if (isFirst) this.#signIn(key.key);
  }
}
