// Examples for an empty conversation.

const text = { type: "string", maxLength: 40 };

function object(properties) {
  const required = Object.keys(properties);
  return { type: "object", properties, required, additionalProperties: false };
}

export const STARTERS = {
  chat: { prompt: "Explain in three sentences what a cache is." },
  tools: {
    prompt: "What is the weather in Lisbon?",
    tools: [
      {
        name: "get_weather",
        description: "Get the weather in a city.",
        parameters: object({ city: text }),
      },
    ],
  },
  schema: {
    prompt: "Describe Lisbon in JSON, with its name, country and population.",
    schema: object({
      name: text,
      country: text,
      population: { type: "integer", minimum: 0, maximum: 1e9 },
    }),
  },
};
