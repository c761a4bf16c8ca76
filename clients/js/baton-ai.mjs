// A stand-in for the `env.AI` binding of Cloudflare Workers that talks to a Baton cluster.
// It uses only web APIs, so it runs in Workers and in Node 18 or later.

export class InferenceUpstreamError extends Error {
  constructor(message, { code, status } = {}) {
    // Callers of the real binding read the code from the start of the message.
    super(code === undefined ? message : `${code}: ${message}`);
    this.name = "InferenceUpstreamError";
    this.code = code;
    this.status = status;
  }
}

export function createBinding({ baseURL, apiKey, accountId = "default", fetch: ownFetch }) {
  const origin = String(new URL(baseURL)).replace(/\/+$/, "");
  const base = `${origin}/client/v4/accounts/${encodeURIComponent(accountId)}/ai`;

  function send(path, init, extraHeaders) {
    const headers = new Headers(extraHeaders);
    headers.set("content-type", "application/json");
    if (apiKey) headers.set("authorization", `Bearer ${apiKey}`);
    return (ownFetch ?? fetch)(base + path, { ...init, headers });
  }

  const binding = {
    lastRequestId: null,

    async run(model, inputs, options = {}) {
      const query = options.queueRequest ? "?queueRequest=true" : "";
      const init = { method: "POST", body: runBody(inputs, options), signal: options.signal };
      const path = `/run/${encodeURIComponent(model)}${query}`;
      const response = await send(path, init, runHeaders(options));
      binding.lastRequestId = response.headers.get("x-request-id");
      if (options.returnRawResponse) return withoutEnvelope(response);
      return isStream(response) ? response.body : resultOf(response);
    },

    async models(search = {}) {
      const given = Object.entries(search).filter(([, value]) => value != null);
      return resultOf(await send(`/models/search?${new URLSearchParams(given)}`, {}));
    },
  };
  return binding;
}

function runBody(inputs, { rejectIfBusy }) {
  if (rejectIfBusy == null) return JSON.stringify(inputs);
  return JSON.stringify({ ...inputs, options: { ...inputs?.options, rejectIfBusy } });
}

function runHeaders({ extraHeaders, sessionAffinity, idempotencyKey }) {
  const headers = new Headers(extraHeaders);
  if (sessionAffinity) headers.set("x-session-affinity", sessionAffinity);
  if (idempotencyKey) headers.set("idempotency-key", idempotencyKey);
  return headers;
}

function isStream(response) {
  return response.ok && response.headers.get("content-type")?.startsWith("text/event-stream");
}

async function resultOf(response) {
  if (!response.ok) throw errorFrom(await response.text(), response.status);
  return (await response.json()).result;
}

// The real binding's raw response holds the result alone.
async function withoutEnvelope(response) {
  if (!response.ok || isStream(response)) return response;
  const headers = new Headers(response.headers);
  headers.delete("content-length");
  headers.delete("content-encoding");
  return Response.json(await resultOf(response), { status: response.status, headers });
}

function errorFrom(body, status) {
  try {
    const [{ code, message }] = JSON.parse(body).errors;
    return new InferenceUpstreamError(message, { code, status });
  } catch {
    // The error came from a proxy, and is not in Baton's format.
    return new InferenceUpstreamError(body || `HTTP ${status}`, { status });
  }
}
