// The cards that come from the database: the batch queue, and usage.

import { el } from "../dom.js";
import { compact, count, dollars, duration, percent, plural } from "../format.js";
import { cardHead, empty, row, table } from "../table.js";
import { sum } from "./traffic.js";

const USAGE_DAYS = 7;
const MAX_ROWS = 10;

/** Returns errors as values, since the rest of the view works without the database. */
export async function fetchQueueAndUsage(api) {
  const first = new Date(Date.now() - (USAGE_DAYS - 1) * 86400e3).toISOString().slice(0, 10);
  const paths = ["admin/queue", `admin/usage?since=${first}`];
  const attempt = (path) => api.get(path).catch((error) => error);
  const [queue, usage] = await Promise.all(paths.map(attempt));
  return { queue, usage };
}

export function queueCard(queue, model) {
  if (queue instanceof Error) return [cardHead("Batch queue"), empty(queue.message)];
  const backlogs = queue.backlogs.filter((backlog) => !model || backlog.model === model);
  const events = queue.undelivered_events;
  const head = cardHead(
    "Batch queue",
    queue.paused && el("span", { class: "badge" }, "paused"),
    events && el("span", { class: "badge" }, plural(events, "undelivered webhook")),
    plural(sum(backlogs, (backlog) => backlog.requests), "item"),
  );
  const rows = backlogs
    .toSorted((a, b) => b.requests - a.requests)
    .map((own) => [accountCell(own), count(own.requests), duration(Math.ceil(own.oldest_seconds))]);
  return [head, listing(["Account", "Items", "Oldest"], rows, "Nothing is queued.")];
}

export function usageCard(report, model) {
  if (report instanceof Error) return [cardHead("Usage"), empty(report.message)];
  const lines = report.usage.filter((line) => !model || line.model === model);
  const total = (own, name) => sum(own, (line) => Number(line[name]));
  const rows = [...Map.groupBy(lines, (line) => `${line.account} ${line.model}`).values()]
    .sort((a, b) => total(b, "requests") - total(a, "requests"))
    .sort((a, b) => total(b, "cost") - total(a, "cost"))
    .map((own) => [
      accountCell(own[0]),
      count(total(own, "requests")),
      compact(total(own, "input_tokens")),
      percent(total(own, "cached_tokens") / total(own, "input_tokens")),
      compact(total(own, "output_tokens")),
      dollars(total(own, "cost")),
    ]);
  const [cost, saved] = [total(lines, "cost"), total(lines, "saved")];
  const money = cost && ` · ${dollars(cost)}, and caching saved ${dollars(saved)}`;
  const head = cardHead("Usage", `Last ${USAGE_DAYS} days`, money);
  const titles = ["Account", "Requests", "Input", "Cached", "Output", "Cost"];
  return [head, listing(titles, rows, "No requests yet.")];
}

function accountCell({ account, model }) {
  return [account, el("span", { class: "hint model", title: model }, model.split("/").at(-1))];
}

function listing(titles, rows, none) {
  if (!rows.length) return empty(none);
  const shown = el("tbody", {}, rows.slice(0, MAX_ROWS).map((cells) => row(cells, 1)));
  const rest = rows.length - MAX_ROWS;
  return [table(titles, 1, shown), rest > 0 && empty(`And ${count(rest)} smaller.`)];
}
