// Usage: node binding.mjs URL MODEL, where the model always says "Hello.".
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";

import { generateText } from "ai";
import { createWorkersAI } from "workers-ai-provider";

import { createBinding, InferenceUpstreamError } from "../../clients/js/baton-ai.mjs";

const [baseURL, model] = process.argv.slice(2);
const ai = createBinding({ baseURL: `${baseURL}/` });
const hello = { prompt: "hi", reasoning_effort: "none" };
const contentOf = (result) => result.choices[0].message.content;

function recording(settings) {
  const sent = [];
  const record = (url, init) => {
    sent.push({ url, ...init });
    return fetch(url, init);
  };
  return [createBinding({ baseURL, fetch: record, ...settings }), sent];
}

test("a result has no envelope, raw or not", async () => {
  assert.equal(contentOf(await ai.run(model, hello)), "Hello.");
  const raw = await ai.run(model, hello, { returnRawResponse: true });
  assert.equal(raw.headers.get("x-baton-decode"), "decode-0");
  assert.equal(contentOf(await raw.json()), "Hello.");
});

test("a stream is the bytes of its events, raw or not", async () => {
  const stream = await ai.run(model, { ...hello, stream: true });
  assert.ok(stream instanceof ReadableStream);
  const raw = await ai.run(model, { ...hello, stream: true }, { returnRawResponse: true });
  for (const response of [new Response(stream), raw]) {
    assert.match(await response.text(), /^data: .*"response":"".*data: \[DONE\]\n\n$/s);
  }
});

test("a refusal is thrown with its code, unless the response is raw", async () => {
  const expected = { code: 5007, status: 400, message: /^5007: No such `model`/ };
  await assert.rejects(ai.run("other", hello), InferenceUpstreamError);
  await assert.rejects(ai.run("other", { ...hello, stream: true }), expected);
  await assert.rejects(ai.models({ page: 0 }), { code: 5006 });
  assert.equal((await ai.run("other", hello, { returnRawResponse: true })).status, 400);
});

test("the provider understands a thrown code", async () => {
  const other = createWorkersAI({ binding: ai })("other");
  await assert.rejects(generateText({ model: other, prompt: "hi" }), { statusCode: 400 });
});

test("a proxy's error keeps its text", async (context) => {
  const proxy = createServer((_, reply) => reply.writeHead(502, { connection: "close" }).end("No"));
  context.after(() => proxy.close());
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const behind = createBinding({ baseURL: `http://127.0.0.1:${proxy.address().port}` });
  await assert.rejects(behind.run(model, hello), { status: 502, message: "No" });
});

test("options reach the cluster", async () => {
  const [binding, sent] = recording({ apiKey: "key", accountId: "me" });
  await binding.run(model, hello, { sessionAffinity: "one", rejectIfBusy: true });
  assert.equal(sent[0].headers.get("authorization"), "Bearer key");
  assert.equal(sent[0].headers.get("x-session-affinity"), "one");
  assert.deepEqual(JSON.parse(sent[0].body).options, { rejectIfBusy: true });

  const sticky = createWorkersAI({ binding })(model, { sessionAffinity: "two" });
  await generateText({ model: sticky, prompt: "hi", maxOutputTokens: 1 });
  assert.equal(sent[1].headers.get("x-session-affinity"), "two");
  assert.match(sent[1].url, /\/accounts\/me\/ai\/run\//);
});

test("a batch is queued once, and polled to its end", async () => {
  const requests = [{ ...hello, external_reference: "a" }, {}];
  const submit = () => ai.run(model, { requests }, { queueRequest: true, idempotencyKey: "k" });
  let result = await submit();
  const { request_id } = result;
  assert.deepEqual(await submit(), { status: "queued", request_id, model });
  while (["queued", "running"].includes(result.status)) {
    await setTimeout(20);
    result = await ai.run(model, { request_id });
  }
  const [good, bad] = result.responses;
  assert.deepEqual([good.external_reference, contentOf(good.result)], ["a", "Hello."]);
  assert.deepEqual([bad.id, bad.success, bad.error.code], [1, false, 5006]);
  await assert.rejects(ai.run(model, { request_id: "none" }), { code: 5504, status: 404 });
});

test("a signal ends a stream", async () => {
  const controller = new AbortController();
  const endless = { ...hello, stream: true, ignore_eos: true };
  const reader = (await ai.run(model, endless, { signal: controller.signal })).getReader();
  await reader.read();
  controller.abort();
  await assert.rejects(reader.closed, { name: "AbortError" });
});

test("models searches the catalog", async () => {
  const found = await ai.models({ search: "kimi", author: undefined });
  assert.deepEqual(found.map((entry) => entry.name), [model]);
  assert.deepEqual(await ai.models({ page: 2 }), []);
});
