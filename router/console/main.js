// Joins the views to the cluster: who is calling, which view shows, and whether it answers.

import { Api, ApiError } from "./api.js";
import { ClusterView } from "./cluster/view.js";
import { patch } from "./dom.js";
import { fetchModels } from "./playground/models.js";
import { Playground } from "./playground/playground.js";
import { SignIn } from "./signin.js";

const POLL_MS = 2000;
const CATALOG_MS = 15000;

class Console {
  #api = new Api();
  #account = null;
  #catalogDue = 0;
  #wake = () => {};

  constructor(page) {
    this.find = (id) => page.getElementById(id);
    this.links = [...page.querySelectorAll("nav a")];
    this.signIn = new SignIn(this.find("sign-in"), this.#api, () => this.#wake());
    this.playground = new Playground(this.find("playground"), this.#api);
    this.cluster = new ClusterView(this.find("cluster"), this.#api);
    addEventListener("hashchange", () => this.#showView());
    this.find("forget-key").addEventListener("click", () => {
      this.signIn.forget();
      location.reload(); // so that nothing of this account stays on the page
    });
  }

  async run() {
    for (;;) {
      const key = this.#api.key;
      await this.#refresh().catch((error) => this.#fail(error, key));
      this.#showView();
      if (this.#api.key && this.#api.key !== key) continue;
      await new Promise((resolve) => {
        this.#wake = resolve;
        if (!this.signIn.isOpen || this.#api.key) setTimeout(resolve, POLL_MS);
      });
    }
  }

  async #refresh() {
    const account = await this.#api.get("account");
    if (performance.now() >= this.#catalogDue) {
      this.playground.offer(await fetchModels(this.#api, account.account));
      this.#catalogDue = performance.now() + CATALOG_MS;
    }
    this.#account = account;
    this.signIn.close();
    this.cluster.admit(account.is_admin);
    this.#showView();
    const isReady = account.is_admin ? await this.cluster.refresh() : await this.#isHealthy();
    this.#report(isReady ? "ready" : "waiting", isReady ? "Ready" : "Not ready");
  }

  #isHealthy() {
    const unready = (error) => (error.status === 503 ? false : Promise.reject(error));
    return this.#api.get("health").then(() => true, unready);
  }

  #fail(error, key) {
    if (!(error instanceof ApiError)) reportError(error);
    this.#catalogDue = 0;
    if (error.status !== 401) {
      return this.#report("lost", "No contact", `${error.message} Trying again…`);
    }
    this.#account = null;
    if (key === this.#api.key) this.signIn.open();
    this.#report("locked", "Needs a key");
  }

  #report(state, title, outage = "") {
    this.find("health").dataset.state = this.find("cluster").dataset.state = state;
    patch(this.find("health"), title);
    patch(this.find("outage"), outage);
    this.find("outage").hidden = !outage;
  }

  #showView() {
    const current = location.hash === "#cluster" ? "#cluster" : "#playground";
    const wasHidden = this.find("playground").hidden;
    for (const link of this.links) {
      link.ariaCurrent = link.hash === current ? "page" : null;
      this.find(link.hash.slice(1)).hidden = !this.#account || link.hash !== current;
    }
    if (wasHidden && !this.find("playground").hidden) this.playground.focus();
    this.find("forget-key").hidden = !this.#account?.key_id;
    patch(this.find("forget-key"), `Sign out of ${this.#account?.account}`);
  }
}

new Console(document).run();
