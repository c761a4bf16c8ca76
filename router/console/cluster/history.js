// Keeps the last minutes of status samples, and derives the plots' points from them.

import { quantile, since, sum, trafficOf } from "./traffic.js";

const WINDOW_SECONDS = 20;
const KEPT_SECONDS = 300;
const WORKER_FACTS = ["model", "role", "blocks_in_use", "blocks_total"];

export class History {
  #samples = [];

  add(time, { totals, workers }) {
    const slim = workers.map((worker) =>
      Object.fromEntries(WORKER_FACTS.map((name) => [name, worker[name]])),
    );
    const oldest = time - KEPT_SECONDS - WINDOW_SECONDS;
    const kept = this.#samples.filter((sample) => oldest < sample.time && sample.time < time);
    this.#samples = [...kept, { time, totals, workers: slim }];
  }

  points(model) {
    const samples = this.#samples.map((sample) => ({
      time: sample.time,
      traffic: trafficOf(sample, model),
      workers: sample.workers.filter((worker) => !model || worker.model === model),
    }));
    const points = samples.map((sample, index) => ({
      time: sample.time,
      prefillUse: kvUse(sample.workers, "prefill"),
      decodeUse: kvUse(sample.workers, "decode"),
      ...rates(samples.slice(0, index), sample),
    }));
    return points.filter((point) => points.at(-1).time - point.time <= KEPT_SECONDS);
  }
}

/** Rates over the window, or over the part of it since the counters were last reset. */
function rates(earlier, now) {
  const isInWindow = (old) => now.time - old.time <= WINDOW_SECONDS;
  const start = earlier.find((old) => isInWindow(old) && since(old.traffic, now.traffic));
  if (!start) return {};
  const recent = since(start.traffic, now.traffic);
  const seconds = now.time - start.time;
  return {
    output: recent.output / seconds,
    hitRate: recent.input ? Math.min(1, recent.cached / recent.input) : NaN,
    transfer: recent.transferBytes / seconds,
    ttft: quantile(recent.ttft, 0.5),
    slowTtft: quantile(recent.ttft, 0.95),
    interToken: quantile(recent.interToken, 0.5),
    slowInterToken: quantile(recent.interToken, 0.95),
  };
}

function kvUse(workers, role) {
  const own = workers.filter((worker) => worker.role === role);
  return sum(own, (worker) => worker.blocks_in_use) / sum(own, (worker) => worker.blocks_total);
}
