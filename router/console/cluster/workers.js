// The groups, each with its workers, and the workers that are still loading.

import { el } from "../dom.js";
import { bytes, count, percent, plural } from "../format.js";
import { cardHead, empty, row, table } from "./table.js";

const TEXT_COLUMNS = 3;

export function workersCard({ groups, workers, loading }) {
  const hasGpus = workers.some((worker) => worker.gpu);
  const titles = ["Worker", "Node", "KV pool", "Running", "Waiting", "Batch items", "KV received"];
  if (hasGpus) titles.push("GPU");
  const wide = (tag, ...children) => el("tr", {}, el(tag, { colspan: titles.length }, children));
  const sections = withStrays(groups, workers).map((group) => {
    const own = workers.filter((worker) => belongs(worker, group));
    const rows = own.map((worker) => row(cells(worker, hasGpus), TEXT_COLUMNS));
    const none = group.replicas?.min === 0 ? "Asleep until there is work." : "No worker is ready.";
    return el("tbody", { class: group.role }, wide("th", groupTitle(group)), own.length ? rows : wide("td", empty(none)));
  });
  const legend = [el("span", { class: "keyed ink" }, "in use"), el("span", { class: "keyed faint" }, "cached")];
  return [cardHead("Workers", legend), loading.map(loadingRow), table(titles, TEXT_COLUMNS, sections)];
}

function belongs(worker, group) {
  return worker.model === group.model && worker.group === group.name;
}

/** During a deploy, a worker may outlast its group, or come before the router knows of it. */
function withStrays(groups, workers) {
  const all = [...groups];
  for (const worker of workers) {
    if (!all.some((group) => belongs(worker, group))) all.push({ model: worker.model, name: worker.group, role: worker.role });
  }
  return all;
}

function groupTitle({ model, name, role, replicas, device, ...layout }) {
  const size = replicas && (replicas.min === replicas.max ? plural(replicas.max, "replica") : `${replicas.min} to ${replicas.max} replicas`);
  const ranks = ["tp", "dp", "ep"].map((kind) => layout[kind] > 1 && `${kind} ${layout[kind]}`);
  const facts = [name !== role && role, model, size, ...ranks, device];
  return [el("b", { class: `keyed ${role}` }, name), el("span", { class: "hint" }, facts.filter(Boolean).join(" · "))];
}

function cells(worker, hasGpus) {
  const { background, gpu, failed_transfers: failed } = worker;
  return [
    [el("code", {}, worker.id), worker.state !== "ready" && el("span", { class: "badge" }, worker.state)],
    el("span", { class: "node", title: worker.node }, worker.node),
    pool(worker),
    count(worker.running),
    count(worker.waiting),
    count(background.running + background.waiting),
    [failed && el("span", { class: "badge bad" }, `${count(failed)} failed`), bytes(worker.kv_bytes_received)],
    ...(hasGpus ? [gpu && `${percent(gpu.utilization)} · ${bytes(gpu.memory_used)} of ${bytes(gpu.memory_total)}`] : []),
  ];
}

function pool({ blocks_in_use: used, blocks_cached: cached, blocks_total: total, block_bytes, tiers }) {
  const title = `${count(used)} blocks in use and ${count(cached)} cached, of ${count(total)}`;
  const spilled = Object.entries(tiers).map(([name, tier]) => ` · ${name} ${percent(tier.blocks_cached / tier.blocks_total)}`);
  const text = el("span", { class: "hint" }, `${percent(used / total)} of ${bytes(total * block_bytes)}`, spilled);
  return el("span", { class: "pool" }, meter(title, used / total, cached / total), text);
}

function loadingRow({ id, progress, error }) {
  const state = error
    ? el("span", { class: "error" }, `Failed to load: ${error}`)
    : el("span", { class: "pool" }, meter("Loading", progress), el("span", { class: "hint" }, `Loading, ${percent(progress)}`));
  return el("div", { class: "loading" }, el("code", {}, id), state);
}

function meter(title, ...shares) {
  const parts = shares.map((share) => el("i", { style: { width: `${(100 * share).toFixed(1)}%` } }));
  return el("span", { class: "meter", role: "img", title, "aria-label": title }, parts);
}
