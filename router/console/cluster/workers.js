// The groups, each with its workers, and the workers that are still loading.

import { el } from "../dom.js";
import { bytes, count, percent, plural } from "../format.js";
import { missingFrom } from "../health.js";
import { cardHead, empty, meter, row, table } from "../table.js";

const TEXT_COLUMNS = 3;

export function workersCard({ groups, workers, loading }) {
  const hasGpus = workers.some((worker) => worker.gpu);
  const titles = ["Worker", "Node", "KV pool", "Running", "Waiting", "Batch items", "KV received"];
  const hasDrafts = workers.some((worker) => worker.drafted_tokens);
  if (hasDrafts) titles.push("Drafts accepted");
  if (hasGpus) titles.push("GPU");
  const wide = (tag, ...children) => el("tr", {}, el(tag, { colspan: titles.length }, children));
  const sections = withUnlistedGroups(groups, workers).map((group) => {
    const own = workers.filter((worker) => belongs(worker, group));
    const rows = own.map((worker) => {
      const line = row(cells(worker, group, hasDrafts, hasGpus), TEXT_COLUMNS);
      line.classList.add(worker.role);
      return line;
    });
    const none = group.replicas?.min === 0 ? "Asleep until there is work." : "No worker is ready.";
    const body = own.length ? rows : wide("td", empty(none));
    return el("tbody", { class: group.role }, wide("th", groupTitle(group)), body);
  });
  const key = (tone, text) => el("span", { class: `keyed ${tone}` }, text);
  const head = cardHead("Workers", key("ink", "KV in use"), key("faint", "cached"));
  return [head, loading.map(loadingRow), table(titles, TEXT_COLUMNS, sections)];
}

function belongs(worker, group) {
  return worker.model === group.model && worker.group === group.name;
}

/** During a deploy, a worker may outlast its group, or come before the router knows of it. */
function withUnlistedGroups(groups, workers) {
  const all = [...groups];
  for (const worker of workers) {
    const { model, group: name, role } = worker;
    if (!all.some((group) => belongs(worker, group))) all.push({ model, name, role });
  }
  return all;
}

function groupTitle(group) {
  const { model, name, role, replicas, device, draft, ...layout } = group;
  const size = replicas && describeSize(replicas, group.ready_replicas);
  const kinds = ["tp", "dcp", "dp", "ep"];
  const ranks = kinds.map((kind) => layout[kind] > 1 && `${kind} ${layout[kind]}`);
  const facts = [name !== role && role, model, size, ...ranks, device, draft && `draft ${draft}`];
  const missing = missingFrom(group);
  return [
    el("b", { class: `keyed ${role}` }, name),
    hint(facts.filter(Boolean).join(" · ")),
    missing && el("span", { class: "badge bad" }, `${missing} missing`),
  ];
}

function describeSize({ min, max }, ready) {
  if (min !== max) return `${ready} ready of ${min} to ${max} replicas`;
  return ready === max ? plural(max, "replica") : `${ready} of ${plural(max, "replica")} ready`;
}

function cells(worker, group, hasDrafts, hasGpus) {
  const { id, state, background, gpu, failed_transfers: failed } = worker;
  const failures = failed && el("span", { class: "badge bad" }, `${count(failed)} failed`);
  return [
    [
      el("code", {}, id),
      group.role === "auto" && currentRole(worker),
      state !== "ready" && el("span", { class: "badge" }, state),
    ],
    el("span", { class: "node", title: worker.node }, worker.node),
    [pool(worker), worker.slots && slots(worker.slots)],
    count(worker.running),
    count(worker.waiting),
    count(background.running + background.waiting),
    [failures, bytes(worker.kv_bytes_received)],
    ...(hasDrafts ? [acceptance(worker.drafts ?? {})] : []),
    ...(hasGpus ? [gpu && gpuUse(gpu)] : []),
  ];
}

function currentRole({ role, role_changes: changes }) {
  return el("span", { class: "badge role", title: `${plural(changes, "change")} of role` }, role);
}

function acceptance(drafts) {
  const used = Object.entries(drafts).filter(([, { drafted }]) => drafted);
  return used.reverse().map(([source, { drafted, accepted }]) => {
    const title = `${count(accepted)} of ${plural(drafted, "draft token")}`;
    return el("div", { title }, hint(source), ` ${percent(accepted / drafted)}`);
  });
}

function gpuUse({ utilization, memory_used, memory_total }) {
  return `${percent(utilization)} · ${bytes(memory_used)} of ${bytes(memory_total)}`;
}

function pool(worker) {
  const { blocks_in_use: used, blocks_cached: cached, blocks_total: total } = worker;
  const title = `${count(used)} blocks in use and ${count(cached)} cached, of ${count(total)}`;
  const offloaded = Object.entries(worker.tiers).map(
    ([name, tier]) => ` · ${name} ${percent(tier.blocks_cached / tier.blocks_total)}`,
  );
  const text = hint(`${percent(used / total)} of ${bytes(total * worker.block_bytes)}`, offloaded);
  return el("span", { class: "pool" }, meter(title, used / total, cached / total), text);
}

function slots({ in_use: used, cached, total }) {
  const title = `${count(used)} state slots in use and ${count(cached)} cached, of ${count(total)}`;
  const text = hint(`${percent(used / total)} of ${count(total)} slots`);
  return el("div", { class: "pool" }, meter(title, used / total, cached / total), text);
}

function loadingRow({ id, progress, error }) {
  const text = `Loading, ${percent(progress)}`;
  const state = error
    ? el("span", { class: "error" }, `Failed to load: ${error}`)
    : el("span", { class: "pool" }, meter("Loading", progress), hint(text));
  return el("div", { class: "loading" }, el("code", {}, id), state);
}

function hint(...texts) {
  return el("span", { class: "hint" }, texts);
}
