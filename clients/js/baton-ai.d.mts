export interface Settings {
  /** The cluster's address, such as `http://127.0.0.1:8000`. */
  baseURL: string | URL;
  apiKey?: string;
  accountId?: string;
  /** In place of the global `fetch`, as for a service binding. */
  fetch?: (url: string, init: RequestInit) => Promise<Response>;
}

export interface RunOptions {
  extraHeaders?: Record<string, string> | Headers;
  /** Sent as `x-session-affinity`. */
  sessionAffinity?: string;
  /** Gives the `Response`, whatever its status. */
  returnRawResponse?: boolean;
  rejectIfBusy?: boolean;
  queueRequest?: boolean;
  signal?: AbortSignal;
  /** Others, such as `gateway`, are ignored. */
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

export interface CatalogEntry {
  id: string;
  source: number;
  name: string;
  aliases: string[];
  description: string;
  tags: string[];
  task: { id: string; name: string; description: string };
  properties: { property_id: string; value: string }[];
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
  run(model: string, inputs: Inputs, options?: RunOptions): Promise<Record<string, any>>;
  models(search?: Search): Promise<CatalogEntry[]>;
}

export class InferenceUpstreamError extends Error {
  /** The Workers AI code, such as 3040. */
  code?: number;
  status?: number;
}

export function createBinding(settings: Settings): Binding;
