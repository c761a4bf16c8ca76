// Calls the cluster that served this page. Paths are relative, so a proxy may add a prefix.

const TIMEOUT_MS = 8000;
const ADMIN_TIMEOUT_MS = 60000; // a report may be large, and a change may wait for the database

export class ApiError extends Error {
  /** `status` is 0 if the cluster did not answer. Only a router's error has a `code`. */
  constructor(message, status = 0, code = undefined, field = undefined) {
    super(message);
    this.status = status;
    this.field = field;
    this.cameFromRouter = ![undefined, "no_router"].includes(code);
  }

  /** Whether the same request may succeed once the cluster is back, or a new key is given. */
  get isTemporary() {
    return [0, 401, 502, 503, 504].includes(this.status);
  }
}

export class Api {
  key = "";

  async get(path) {
    const response = await this.#send(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return response.json().catch(unreachable);
  }

  /** Calls a route under /admin, without `query`'s empty values. Returns JSON, or a CSV blob. */
  async admin(method, route, { query = {}, body } = {}) {
    const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
    const response = await this.#send(`admin/${route}?${given}`, {
      method,
      body: JSON.stringify(body),
      headers: body && { "content-type": "application/json" },
      signal: AbortSignal.timeout(ADMIN_TIMEOUT_MS),
    });
    return (query.format === "csv" ? response.blob() : response.json()).catch(unreachable);
  }

  post(path, body, headers, signal) {
    headers = { ...headers, "content-type": "application/json" };
    return this.#send(path, { method: "POST", body: JSON.stringify(body), headers, signal });
  }

  async #send(path, options) {
    const key = this.key && { authorization: `Bearer ${this.key}` };
    const request = { ...options, headers: { ...options.headers, ...key }, cache: "no-store" };
    const response = await fetch(path, request).catch(unreachable);
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    const { status } = response;
    const message = body?.errors?.[0]?.message ?? `The cluster answered with status ${status}.`;
    throw new ApiError(message, status, body?.error?.code, body?.error?.param);
  }
}

function unreachable() {
  throw new ApiError("The cluster does not answer.");
}
