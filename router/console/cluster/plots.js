// The cards that each show a metric and a chart of its recent history.

import { el, patch } from "../dom.js";
import { byteRate, bytes, compact, count, duration, percent } from "../format.js";
import { chart, spanOf } from "./chart.js";
import { quantile, sum } from "./traffic.js";

const percentiles = (median, slow) => [
  { key: median, name: "p50", tone: "decode" },
  { key: slow, name: "p95", tone: "faint" },
];
const at = (histogram, share) => duration(quantile(histogram, share));
const overall = (histogram) =>
  sum(histogram.counts)
    ? `Since start: p50 ${at(histogram, 0.5)}, p95 ${at(histogram, 0.95)}`
    : "No requests yet";

const PLOTS = [
  {
    title: "Output",
    lines: [{ key: "output", name: "tokens/s", tone: "decode" }],
    show: compact,
    minTop: 10,
    note: ({ traffic }) => `Since start: ${compact(traffic.output)} tokens`,
  },
  {
    title: "Time to first token",
    lines: percentiles("ttft", "slowTtft"),
    show: duration,
    minTop: 0.1,
    note: ({ traffic }) => overall(traffic.ttft),
  },
  {
    title: "Time between tokens",
    lines: percentiles("interToken", "slowInterToken"),
    show: duration,
    minTop: 0.01,
    note: ({ traffic }) => overall(traffic.interToken),
  },
  {
    title: "Cache hit rate",
    lines: [{ key: "hitRate", name: "of prompt tokens", tone: "decode" }],
    show: percent,
    fixedTop: 1,
    note: ({ traffic: { cached, input } }) =>
      input
        ? `Since start: ${percent(cached / input)} of ${compact(input)} tokens`
        : "No requests yet",
  },
  {
    title: "KV in use",
    lines: [
      { key: "decodeUse", name: "decode", tone: "decode" },
      { key: "prefillUse", name: "prefill", tone: "prefill" },
    ],
    show: percent,
    minTop: 0.1,
    note: ({ workers }) => {
      const size = (blocks) => bytes(sum(workers, (worker) => worker[blocks] * worker.block_bytes));
      return `${size("blocks_cached")} more is cached, in pools of ${size("blocks_total")}`;
    },
  },
  {
    title: "KV transfers",
    lines: [{ key: "transfer", name: "", tone: "decode" }],
    show: byteRate,
    minTop: 1024,
    base: 2,
    note: ({ traffic }) => {
      const { transferBytes: size, transferSeconds: seconds, failedTransfers: failed } = traffic;
      const speed = seconds ? ` at ${byteRate(size / seconds)}` : "";
      return `${bytes(size)} read${speed}, ${count(failed)} failed`;
    },
  },
];

export function makePlots() {
  return PLOTS.map((spec) => new Plot(spec));
}

class Plot {
  #spec;
  #points = [];
  #pointer = null; // from 0 at the chart's left to 1
  #head = el("header", {});
  #chart = el("div", { class: "chart" });
  #note = el("p", { class: "hint" });

  constructor(spec) {
    this.#spec = spec;
    const parts = [this.#head, this.#chart, this.#note];
    this.node = el("section", { class: "card plot", "aria-label": spec.title }, parts);
    this.#chart.addEventListener("pointermove", ({ clientX }) => {
      const { left, width } = this.#chart.getBoundingClientRect();
      this.#draw((clientX - left) / width);
    });
    this.#chart.addEventListener("pointerleave", () => this.#draw(null));
  }

  update(points, facts) {
    this.#points = points;
    patch(this.#note, this.#spec.note(facts));
    this.#draw(this.#pointer);
  }

  #draw(pointer) {
    this.#pointer = pointer;
    const { title, lines, show } = this.#spec;
    const last = this.#points.at(-1);
    const time = last.time - (1 - pointer) * spanOf(this.#points);
    const marked = pointer === null ? null : this.#points.find((point) => point.time >= time);
    const value = (key) => el("b", {}, show((marked ?? last)[key]));
    const reading = ({ key, name, tone }) =>
      el("span", { class: lines.length > 1 ? `keyed ${tone}` : "" }, value(key), name);
    const seconds = marked && Math.round(last.time - marked.time);
    const age = seconds && el("span", {}, `${duration(seconds)} ago`);
    patch(this.#head, el("h3", {}, title, age), el("p", { class: "readings" }, lines.map(reading)));
    patch(this.#chart, chart(this.#points, this.#spec, marked));
  }
}
