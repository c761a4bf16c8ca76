// The entry point: polls the cluster for the account and its health, and switches views.
//
// A page serves one account. A key for another account reloads the page, which is the only sure
// way to drop the previous account's conversation, streams and other state.

import { Api, ApiError } from "./api.js";
import { ClusterView } from "./cluster/view.js";
import { patch } from "./dom.js";
import { HEALTH, outage } from "./health.js";
import { AdminView } from "./manage/view.js";
import { fetchModels } from "./playground/models.js";
import { Playground } from "./playground/playground.js";
import { SignIn } from "./signin.js";
import { AccountStorage } from "./storage.js";

const POLL_MS = 2000;
const CATALOG_MS = 15000;

class Console {
  #api = new Api();
  #owner = null; // the account that the page's contents belong to
  #account = null; // the same account, but null until the current key is verified
  #isLeaving = false;
  #catalogDue = 0;
  #wake = () => {};

  constructor(page) {
    this.find = (id) => page.getElementById(id);
    this.links = [...page.querySelectorAll("nav a")];
    this.signIn = new SignIn(this.find("sign-in"), this.#api, () => this.#wake());
    this.playground = new Playground(this.find("playground"), this.#api);
    this.cluster = new ClusterView(this.find("cluster"), this.#api);
    this.admin = new AdminView(this.find("admin"), this.#api, (key) => this.signIn.use(key));
    addEventListener("hashchange", () => this.#showView());
    // The Back button can bring back a live page from before the key was changed.
    addEventListener("pageshow", ({ persisted }) => {
      if (persisted && !this.signIn.isCurrent) this.#startOver();
    });
    this.find("forget-key").addEventListener("click", () => {
      this.signIn.forget();
      AccountStorage.erase();
      this.#startOver();
    });
  }

  async run() {
    while (!this.#isLeaving) {
      const key = this.#api.key;
      await this.#refresh(key).catch((error) => this.#fail(error, key));
      this.#showView();
      if (this.#api.key && this.#api.key !== key) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        if (!this.signIn.isOpen || this.#api.key) setTimeout(resolve, POLL_MS);
      });
    }
  }

  async #refresh(key) {
    const account = await this.#api.get("account");
    if (this.#owner && !isSameCaller(this.#owner, account)) return this.#startOver();
    if (!account.is_read_only && performance.now() >= this.#catalogDue) {
      this.playground.setModels(await fetchModels(this.#api, account.account));
      this.#catalogDue = performance.now() + CATALOG_MS;
    }
    // The key may have changed during the await, and the new key is not verified yet.
    if (key !== this.#api.key || this.#isLeaving) return;
    if (!this.#owner) this.playground.restore(new AccountStorage(account.account));
    this.#owner = this.#account = account;
    this.signIn.close();
    this.cluster.setAdmin(seesAll(account));
    this.#showView();
    this.#report(seesAll(account) ? await this.cluster.refresh() : await this.#publicHealth());
  }

  #publicHealth() {
    const unready = (error) => (error.status === 503 ? HEALTH.unready : Promise.reject(error));
    return this.#api.get("health").then(() => HEALTH.ready, unready);
  }

  #fail(error, key) {
    if (!(error instanceof ApiError)) reportError(error);
    this.#catalogDue = 0;
    if (error.status !== 401) return this.#report(outage(error));
    this.#lock();
    if (key === this.#api.key) this.signIn.open(error.message);
    this.#report(HEALTH.locked);
  }

  #lock() {
    this.#account = null;
    this.playground.stop();
    this.#showView();
  }

  async #startOver() {
    this.#isLeaving = true;
    this.#lock();
    await this.admin.secretDismissed; // a new key cannot be shown again
    location.reload();
  }

  #report({ state, title, detail = "", canServe = false }) {
    for (const id of ["health", "outage", "cluster", "admin"]) this.find(id).dataset.state = state;
    patch(this.find("health"), title);
    patch(this.find("outage"), detail);
    this.find("outage").hidden = !detail;
    this.playground.noteHealth(canServe);
  }

  #showView() {
    const account = this.#account;
    for (const link of this.links) link.hidden = link.matches(".for-admins") && !seesAll(account);
    const home = this.links[account?.is_read_only ? 1 : 0];
    const current = this.links.find((link) => link.hash === location.hash && !link.hidden) ?? home;
    const view = account && current.hash.slice(1);
    for (const link of this.links) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
    const wasHidden = this.find("playground").hidden;
    this.find("playground").hidden = view !== "playground" || account.is_read_only;
    this.find("read-only").hidden = view !== "playground" || !account.is_read_only;
    this.find("cluster").hidden = view !== "cluster";
    this.admin.show(view, account);
    if (wasHidden && !this.find("playground").hidden) this.playground.focus();
    this.find("forget-key").hidden = !account?.key_id;
    patch(this.find("forget-key"), `Sign out of ${account?.account}`);
  }
}

function seesAll(account) {
  return Boolean(account?.is_admin || account?.is_read_only);
}

/** The role counts too, because an admin's page holds the usage of every account. */
function isSameCaller(one, other) {
  return ["account", "is_admin", "is_read_only"].every((name) => one[name] === other[name]);
}

new Console(document).run();
