// Formats numbers for display. An unknown value becomes a dash.

const known = (show) => (value) => (Number.isFinite(value) ? show(value) : "–");
const digits = (value, most) => value.toLocaleString("en", { maximumSignificantDigits: most });

export const count = known((value) => value.toLocaleString("en"));

export const compact = known((value) =>
  value < 1000
    ? value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 })
    : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }),
);

export const percent = known((share) =>
  share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`,
);

export const duration = known((seconds) => {
  if (seconds < 0.9995) return `${digits(seconds * 1000, seconds < 0.1 ? 2 : 3)} ms`;
  if (seconds < 120) return `${digits(seconds, seconds < 10 ? 3 : 2)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${digits(seconds / 3600, 2)} h`;
});

export const bytes = known((size) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${digits(size / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export const byteRate = known((rate) => `${bytes(rate)}/s`);

export const dollars = known((amount) => {
  const cents = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  return `$${amount > 0 && amount < 0.1 ? digits(amount, 2) : amount.toLocaleString("en", cents)}`;
});

/** An RFC 3339 time, as "2026-12-01 09:30:00" in UTC. */
export function utc(time) {
  return new Date(time).toISOString().slice(0, 19).replace("T", " ");
}

export function plural(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}
