// One streamed reply: its content so far, and its timing.

import { ApiError } from "../api.js";

const ROUTE = "v1/chat/completions";
// Usage comes in every chunk, so that a stopped reply has token counts too.
const STREAMING = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};
const CUT_SHORT = "The connection was lost before the reply ended.";

export class Reply {
  reasoning = "";
  content = "";
  calls = [];
  finish = null;
  usage = null;
  prefill = null;
  decode = null;
  unenforced = [];
  isFree = false;
  #isComplete = false;
  #sent;
  #first;
  #last;

  /** Resolves when the stream ends with [DONE], and rejects on any other ending. */
  async stream(api, body, session, signal, onChange) {
    this.#sent = performance.now();
    const headers = { "x-session-affinity": session };
    const response = await api.post(ROUTE, { ...body, ...STREAMING }, headers, signal);
    this.prefill = response.headers.get("x-baton-prefill");
    this.decode = response.headers.get("x-baton-decode");
    this.unenforced = response.headers.get("x-baton-unenforced")?.split(",").map(place) ?? [];
    for await (const data of events(response)) {
      this.#isComplete = data === "[DONE]";
      if (this.#isComplete) return;
      this.#add(JSON.parse(data));
      onChange();
    }
    throw new ApiError(CUT_SHORT);
  }

  get hasOutput() {
    return this.#first !== undefined;
  }

  /** In seconds. */
  get ttft() {
    return (this.#first - this.#sent) / 1000;
  }

  /** Tokens a second after the first token, or NaN if the reply came in one piece. */
  get speed() {
    const seconds = (this.#last - this.#first) / 1000;
    const tokens = this.usage?.completion_tokens - 1;
    return tokens > 0 && seconds > 0.005 ? tokens / seconds : NaN;
  }

  /** The calls of a reply that was cut or failed may be invalid, so they are left out. */
  get completeCalls() {
    return this.#isComplete && this.finish === "tool_calls" ? this.calls : [];
  }

  get message() {
    const asSent = ({ id, ...rest }) => ({ id, type: "function", function: rest });
    const calls = this.completeCalls.map(asSent);
    return {
      role: "assistant",
      content: this.content,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(calls.length && { tool_calls: calls }),
    };
  }

  #add({ error, usage, choices }) {
    if (error) {
      this.isFree = error.type === "server_error"; // the cluster does not bill its own failures
      throw new ApiError(error.message, error.code === "no_worker" ? 503 : 500, error.code);
    }
    const { delta = {}, finish_reason } = choices[0] ?? {};
    this.usage = usage ?? this.usage;
    this.finish ??= finish_reason;
    this.reasoning += delta.reasoning_content ?? "";
    this.content += delta.content ?? "";
    for (const piece of delta.tool_calls ?? []) {
      const { name, arguments: text, input } = piece.function ?? piece.custom;
      this.calls[piece.index] ??= { id: piece.id, name, arguments: "" };
      this.calls[piece.index].arguments += text ?? input ?? "";
    }
    this.#last = performance.now();
    if (this.reasoning || this.content || this.calls.length) this.#first ??= this.#last;
  }
}

function place(entry) {
  return decodeURIComponent(entry.trim());
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    yield* frames.filter((frame) => frame.startsWith("data: ")).map((frame) => frame.slice(6));
  }
}
