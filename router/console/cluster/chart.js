// A line chart of the last minutes.

import { el, svg } from "../dom.js";
import { duration } from "../format.js";

const MIN_SECONDS = 60;
const GAP_SECONDS = 10; // points further apart than this are not joined

export function spanOf(points) {
  return Math.max(MIN_SECONDS, points.at(-1).time - points[0].time);
}

/** Each line plots one `key` of the points, with the CSS class `tone`. `marked` gets a cursor. */
export function chart(points, { lines, show, minTop, fixedTop, base = 10 }, marked) {
  const values = lines.flatMap(({ key }) => points.map((point) => point[key] || 0));
  const top = fixedTop ?? roundUp(Math.max(minTop, ...values), base);
  const span = spanOf(points);
  const x = ({ time }) => (100 * (1 - (points.at(-1).time - time) / span)).toFixed(2);
  const y = (value) => (100 * (1 - value / top)).toFixed(2);
  const draw = ({ key, tone }, index) =>
    runs(points, key).map((run) => {
      const steps = run.map((point) => `${x(point)},${y(point[key])}`).join("L");
      const area = svg("path", { class: `area ${tone}`, d: `M${x(run[0])},100L${steps}V100Z` });
      return [index === 0 && area, svg("path", { class: `line ${tone}`, d: `M${steps}h0` })];
    });
  const ends = [`${duration(Math.round(span))} ago`, "now"];
  return [
    el("span", { class: "scale" }, show(top)),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true },
      svg("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" }),
      lines.map(draw).reverse(),
      marked && svg("path", { class: "cursor", d: `M${x(marked)},0V100` }),
    ),
    el("span", { class: "times" }, ends.map((text) => el("span", {}, text))),
  ];
}

/** Splits the points at gaps, so that no line is drawn where nothing was measured. */
function runs(points, key) {
  const found = [];
  points.forEach((point, index) => {
    if (!Number.isFinite(point[key])) return;
    const before = points[index - 1];
    const goesOn = Number.isFinite(before?.[key]) && point.time - before.time < GAP_SECONDS;
    if (goesOn) found.at(-1).push(point);
    else found.push([point]);
  });
  return found;
}

function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(value) / Math.log(base));
  const steps = base === 10 ? [1, 2, 3, 4, 6, 8, 10] : [1, 2];
  return unit * (steps.find((step) => step * unit >= value) ?? base);
}
