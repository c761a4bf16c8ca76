// The cluster's condition, as the page's header and banner show it.

export const HEALTH = {
  ready: { state: "ready", title: "Ready", canServe: true },
  degraded: { state: "waiting", title: "Degraded", canServe: true },
  unready: {
    state: "waiting",
    title: "Not ready",
    detail: "A model has no decode worker ready. Its requests wait for one.",
  },
  locked: { state: "locked", title: "Needs a key" },
};

/** The health according to /admin/status, which also shows groups that have lost workers. */
export function healthOf({ ready, groups }) {
  const hasOneModel = groups.every((group) => group.model === groups[0].model);
  const shortfall = ({ model, name, replicas, ready_replicas: has }) =>
    `${name}${hasOneModel ? "" : ` of ${model}`} has ${has} of ${replicas.min}`;
  const short = groups.filter(missingFrom).map(shortfall);
  const detail = `Too few replicas are ready: ${short.join(", ")}.`;
  if (!short.length) return ready ? HEALTH.ready : HEALTH.unready;
  return { ...(ready ? HEALTH.degraded : HEALTH.unready), detail };
}

/** How many replicas a group needs to reach its minimum. */
export function missingFrom({ replicas, ready_replicas: ready }) {
  return replicas ? Math.max(0, replicas.min - ready) : 0;
}

/** The health after a failed poll. A 503 means that the cluster is up but cannot serve yet. */
export function outage({ message, status }) {
  const [state, title] = status === 503 ? ["unavailable", "Not ready"] : ["lost", "No contact"];
  return { state, title, detail: `${message} Trying again…` };
}
