// Calls the cluster that served this page. Paths are relative, so a proxy may add a prefix.

const PATIENCE_MS = 8000;

export class ApiError extends Error {
  /** A `status` of 0 means that the cluster did not answer. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export class Api {
  key = "";

  async get(path) {
    const response = await this.#send(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
    return response.json().catch(unreachable);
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
    const message = (await response.json().catch(() => null))?.errors?.[0]?.message;
    const { status } = response;
    throw new ApiError(message ?? `The cluster answered with status ${status}.`, status);
  }
}

function unreachable() {
  throw new ApiError("The cluster does not answer.");
}
