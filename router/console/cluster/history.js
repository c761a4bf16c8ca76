// The statuses of the last minutes, and the points that they give the plots.

import { quantile, since, sum, trafficOf } from "./traffic.js";

export const WINDOW_SECONDS = 20;
const KEPT_SECONDS = 300;

export class History {
  #samples = [];

  add(time, { totals, workers }) {
    const slim = workers.map(({ id, model, role, blocks_in_use, blocks_total, kv_bytes_received }) => (
      { id, model, role, blocks_in_use, blocks_total, kv_bytes_received }
    ));
    const kept = this.#samples.filter((sample) => time - sample.time < KEPT_SECONDS + WINDOW_SECONDS);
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

/** Over the window, or what is left of it after a reset. */
function rates(earlier, now) {
  const start = earlier.find((old) => now.time - old.time <= WINDOW_SECONDS && since(old.traffic, now.traffic));
  if (!start) return {};
  const recent = since(start.traffic, now.traffic);
  const seconds = now.time - start.time;
  return {
    output: recent.output / seconds,
    hitRate: recent.input ? Math.min(1, recent.cached / recent.input) : NaN,
    transfer: bytesMoved(start.workers, now.workers) / seconds,
    ttft: quantile(recent.ttft, 0.5),
    slowTtft: quantile(recent.ttft, 0.95),
    interToken: quantile(recent.interToken, 0.5),
    slowInterToken: quantile(recent.interToken, 0.95),
  };
}

/** Only workers that were there at both times count, so that one's coming or going is no transfer. */
function bytesMoved(before, now) {
  const had = new Map(before.map((worker) => [worker.id, worker.kv_bytes_received]));
  return sum(now, ({ id, kv_bytes_received: has }) => Math.max(0, has - (had.get(id) ?? has)));
}

function kvUse(workers, role) {
  const own = workers.filter((worker) => worker.role === role);
  return sum(own, (worker) => worker.blocks_in_use) / sum(own, (worker) => worker.blocks_total);
}
