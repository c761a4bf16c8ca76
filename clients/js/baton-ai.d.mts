export interface Settings {
  /** The cluster's address, such as `http://127.0.0.1:8000`. */
  baseURL: string | URL;
  apiKey?: string;
  /** The key's account. */
  accountId?: string;
  /** Replaces the global `fetch`, for example with a service binding's. */
  fetch?: (url: string, init: RequestInit) => Promise<Response>;
}

export interface RunOptions {
  extraHeaders?: Record<string, string> | Headers;
  /** Sent as `x-session-affinity`. */
  sessionAffinity?: string;
  /** Returns the `Response` itself, whatever its status. */
  returnRawResponse?: boolean;
  rejectIfBusy?: boolean;
  /** Submits `inputs.requests` as a batch. To poll it, run `{ request_id }`. */
  queueRequest?: boolean;
  /** Submitting again with the same key returns the original batch. */
  idempotencyKey?: string;
  signal?: AbortSignal;
  /** Other options, such as `gateway`, are ignored. */
  [option: string]: unknown;
}

export interface Search {
  page?: number;
  per_page?: number;
  search?: string;
  author?: string;
  task?: string;
  source?: number;
  hide_experimental?: boolean;
}

export interface Price {
  unit: string;
  price: number;
  currency: string;
}

export interface Pending {
  status: "queued" | "running";
  request_id: string;
  model: string;
}

export interface BatchResults {
  responses: {
    id: number;
    success: boolean;
    external_reference?: unknown;
    result?: Record<string, any>;
    error?: { code: number; message: string };
  }[];
  usage: { prompt_tokens: number; completion_tokens: number; total_tokens: number };
}

export interface CatalogEntry {
  id: string;
  source: number;
  name: string;
  aliases: string[];
  description: string;
  tags: string[];
  task: { id: string; name: string; description: string };
  properties: { property_id: string; value: string | Price[] }[];
}

type Inputs = Record<string, unknown>;

export interface Binding {
  lastRequestId: string | null;
  run(
    model: string,
    inputs: Inputs,
    options: RunOptions & { returnRawResponse: true },
  ): Promise<Response>;
  run(
    model: string,
    inputs: Inputs & { stream: true },
    options?: RunOptions,
  ): Promise<ReadableStream<Uint8Array>>;
  run(
    model: string,
    inputs: { requests: Inputs[] },
    options: RunOptions & { queueRequest: true },
  ): Promise<Pending>;
  run(
    model: string,
    inputs: { request_id: string },
    options?: RunOptions,
  ): Promise<Pending | BatchResults>;
  run(model: string, inputs: Inputs, options?: RunOptions): Promise<Record<string, any>>;
  models(search?: Search): Promise<CatalogEntry[]>;
}

export class InferenceUpstreamError extends Error {
  /** The Workers AI code, such as 3040. */
  code?: number;
  status?: number;
}

export function createBinding(settings: Settings): Binding;
