// The cluster view: fetches the cluster's state, and fills each card with it.

import { el, patch } from "../dom.js";
import { count, plural } from "../format.js";
import { History } from "./history.js";
import { fetchLedgers, queueCard, usageCard } from "./ledgers.js";
import { makePlots } from "./plots.js";
import { sum, trafficOf } from "./traffic.js";
import { workersCard } from "./workers.js";

const LEDGER_MS = 5000; // they cost the database a query each

export class ClusterView {
  #api;
  #find;
  #history = new History();
  #plots = makePlots();
  #status;
  #ledgers;
  #ledgersDue = 0;

  constructor(root, api) {
    this.#api = api;
    this.#find = (id) => root.querySelector(`#${id}`);
    this.#find("plots").append(...this.#plots.map((plot) => plot.node));
    this.#find("model-filter").addEventListener("change", () => this.#draw());
  }

  admit(isAdmin) {
    this.#find("not-admin").hidden = isAdmin;
    this.#find("overview").hidden = !isAdmin || !this.#status;
  }

  /** Gives whether the cluster is ready. */
  async refresh() {
    this.#status = await this.#api.get("admin/status");
    this.#history.add(Date.now() / 1000, this.#status);
    this.#offerModels();
    this.#draw();
    this.admit(true);
    // Not awaited: a slow database must not hold up the plots.
    if (performance.now() >= this.#ledgersDue) this.#refreshLedgers();
    return this.#status.ready;
  }

  async #refreshLedgers() {
    this.#ledgersDue = Infinity;
    this.#ledgers = await fetchLedgers(this.#api);
    this.#ledgersDue = performance.now() + LEDGER_MS;
    this.#draw();
  }

  #offerModels() {
    const names = [...new Set(this.#status.groups.map((group) => group.model))];
    const options = ["", ...names].map((value) => el("option", { value }, value || "All models"));
    patch(this.#find("model-filter"), options);
    this.#find("model-filter").hidden = names.length < 2;
  }

  #draw() {
    const model = this.#find("model-filter").value;
    const own = (items) => items.filter((item) => !model || item.model === model);
    const [groups, workers] = [own(this.#status.groups), own(this.#status.workers)];
    const traffic = trafficOf(this.#status, model);
    const points = this.#history.points(model);
    for (const plot of this.#plots) plot.update(points, { traffic, workers });
    patch(this.#find("summary"), summary(this.#status, traffic, workers));
    patch(this.#find("workers"), workersCard({ groups, workers, loading: this.#status.loading }));
    if (!this.#ledgers) return;
    patch(this.#find("queue"), queueCard(this.#ledgers.queue, model));
    patch(this.#find("usage"), usageCard(this.#ledgers.usage, model));
  }
}

function summary(status, traffic, workers) {
  const decoders = workers.filter((worker) => worker.role === "decode");
  const open = sum(decoders, (worker) => worker.running + worker.waiting);
  const parts = [
    plural(workers.length, "worker"),
    plural(status.routers, "router"),
    `${plural(open, "request")} under way`,
    `${count(traffic.completed)} completed`,
    traffic.failed && `${count(traffic.failed)} failed`,
    traffic.refused && `${count(traffic.refused)} refused`,
  ];
  return parts.filter(Boolean).join(" · ");
}
