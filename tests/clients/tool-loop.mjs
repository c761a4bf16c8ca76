// Usage: node tool-loop.mjs URL MODEL PROVIDER. Prints what a streamed tool loop did, as JSON.
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { createWorkersAI } from "workers-ai-provider";
import { z } from "zod";

import { createBinding } from "../../clients/js/baton-ai.mjs";

const [baseURL, name, provider] = process.argv.slice(2);
const providers = {
  workers: () => createWorkersAI({ binding: createBinding({ baseURL }) })(name),
  compatible: () => createOpenAICompatible({ name: "baton", baseURL: `${baseURL}/v1` })(name),
};

const ran = [];
const weather = tool({
  description: "Get the current temperature in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute(input) {
    ran.push(input);
    return { city: input.city, celsius: 23 };
  },
});
const result = streamText({
  model: providers[provider](),
  // Without a system prompt, the template writes today's date, and the reply could change with it.
  system: "You are a helpful assistant. Use the tools when you need them.",
  prompt: "What is the temperature in Lisbon right now?",
  tools: { weather },
  temperature: 0,
  maxOutputTokens: 120,
  maxRetries: 0,
  stopWhen: stepCountIs(3),
});

const parts = {};
for await (const part of result.fullStream) {
  if (part.error) throw part.error;
  parts[part.type] = (parts[part.type] ?? 0) + 1;
}
const steps = (await result.steps).map(({ text, finishReason, usage }) => ({
  text,
  finish: finishReason,
  prompt: usage.inputTokens,
  cached: usage.inputTokenDetails.cacheReadTokens,
  output: usage.outputTokens,
}));
console.log(JSON.stringify({ ran, parts, steps }));
