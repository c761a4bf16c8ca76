// Arithmetic on the cluster's cumulative totals.

export function sum(items, valueOf = (item) => item) {
  return items.reduce((total, item) => total + valueOf(item), 0);
}

/** The totals of one model, or of all if `model` is empty, as one set of counters. */
export function trafficOf(status, model) {
  const names = Object.keys(status.totals).filter((name) => !model || name === model);
  const all = names.map((name) => status.totals[name]);
  const total = (valueOf) => sum(all, valueOf);
  const histogram = (name) =>
    (all[0]?.[name].counts ?? []).map((_, index) => total((own) => own[name].counts[index]));
  return {
    input: total((own) => own.tokens.input),
    cached: total((own) => own.tokens.cached_input),
    output: total((own) => own.tokens.output),
    completed: total((own) => own.requests.completed),
    failed: total((own) => own.requests.failed),
    refused: total((own) => own.requests.refused),
    aborted: total((own) => own.requests.aborted),
    placed: total((own) => own.under_way.placed),
    unplaced: total((own) => own.under_way.unplaced),
    transferBytes: total((own) => own.transfers.bytes),
    transferSeconds: total((own) => own.transfers.seconds),
    failedTransfers: total((own) => own.transfers.failed),
    ttft: { bounds: all[0]?.ttft.bounds, counts: histogram("ttft") },
    interToken: { bounds: all[0]?.inter_token.bounds, counts: histogram("inter_token") },
  };
}

/** The change between two samples, or null if the counters were reset. */
export function since(before, now) {
  const less = (name) => ({
    bounds: now[name].bounds,
    counts: now[name].counts.map((count, index) => count - (before[name].counts[index] ?? 0)),
  });
  const change = (name) => now[name] - before[name];
  const changes = ["input", "cached", "output", "transferBytes"].map(change);
  const [input, cached, output, transferBytes] = changes;
  const [ttft, interToken] = [less("ttft"), less("interToken")];
  const wasReset = Math.min(...changes, ...ttft.counts, ...interToken.counts) < 0;
  return wasReset ? null : { input, cached, output, transferBytes, ttft, interToken };
}

/** Interpolated within its bucket, as Prometheus does. NaN if nothing was counted. */
export function quantile({ bounds, counts }, share) {
  let rank = share * sum(counts);
  for (const [index, count] of counts.entries()) {
    if (count && rank <= count) {
      const lower = bounds[index - 1] ?? 0;
      return lower + (((bounds[index] ?? lower) - lower) * rank) / count;
    }
    rank -= count;
  }
  return NaN;
}
