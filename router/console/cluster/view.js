// The cluster view: fetches the cluster's state, and fills each card with it.

import { el, patch } from "../dom.js";
import { count, plural } from "../format.js";
import { healthOf } from "../health.js";
import { History } from "./history.js";
import { fetchQueueAndUsage, queueCard, usageCard } from "./accounts.js";
import { makePlots } from "./plots.js";
import { trafficOf } from "./traffic.js";
import { workersCard } from "./workers.js";

const DATABASE_POLL_MS = 5000; // the queue and usage cards each cost a database query

export class ClusterView {
  #api;
  #find;
  #history = new History();
  #plots = makePlots();
  #status;
  #stored;
  #databaseDue = 0;

  constructor(root, api) {
    this.#api = api;
    this.#find = (id) => root.querySelector(`#${id}`);
    this.#find("plots").append(...this.#plots.map((plot) => plot.node));
    this.#find("model-filter").addEventListener("change", () => this.#draw());
  }

  setAdmin(isAdmin) {
    this.#find("not-admin").hidden = isAdmin;
    this.#find("overview").hidden = !isAdmin || !this.#status;
  }

  /** Returns the cluster's health. */
  async refresh() {
    this.#status = await this.#api.get("admin/status");
    this.#history.add(Date.now() / 1000, this.#status);
    this.#listModels();
    this.#draw();
    this.setAdmin(true);
    // Not awaited: a slow database must not hold up the plots.
    if (performance.now() >= this.#databaseDue) this.#refreshQueueAndUsage();
    return healthOf(this.#status);
  }

  async #refreshQueueAndUsage() {
    this.#databaseDue = Infinity;
    this.#stored = await fetchQueueAndUsage(this.#api);
    this.#databaseDue = performance.now() + DATABASE_POLL_MS;
    this.#draw();
  }

  #listModels() {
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
    patch(this.#find("summary"), summary(this.#status, traffic, workers, Boolean(model)));
    patch(this.#find("workers"), workersCard({ groups, workers, loading: this.#status.loading }));
    if (!this.#stored) return;
    patch(this.#find("queue"), queueCard(this.#stored.queue, model));
    patch(this.#find("usage"), usageCard(this.#stored.usage, model));
  }
}

function summary(status, traffic, workers, isFiltered) {
  const { placed, unplaced } = traffic;
  const waiting = unplaced ? ` (${count(unplaced)} waiting for a worker)` : "";
  const scope = isFiltered ? " in all models" : ""; // these two are not counted by model
  const parts = [
    plural(workers.length, "worker"),
    plural(status.routers, "router"),
    `${plural(placed + unplaced, "request")} under way${waiting}`,
    `${count(traffic.completed)} completed`,
    traffic.aborted && `${count(traffic.aborted)} aborted`,
    traffic.failed && `${count(traffic.failed)} failed`,
    traffic.refused && `${count(traffic.refused)} refused`,
    status.failovers && plural(status.failovers, "failover") + scope,
    status.moves && `${plural(status.moves, "stream")} moved${scope}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
