// Usage: node client.mjs BASE_URL MODEL EMBEDDER. Prints what the official client makes of each reply.
import OpenAI from "openai";

const [baseURL, model, embedder] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "none", maxRetries: 0 });
const question = "What is the capital of France?";
const messages = [{ role: "user", content: question }];
const parameters = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };

const [chat, called, response, embedding, refusal] = await Promise.all([
  client.chat.completions.stream({ model, messages, temperature: 0, max_completion_tokens: 12 }).finalContent(),
  client.chat.completions
    .stream({
      model,
      messages,
      temperature: 0,
      tools: [{ type: "function", function: { name: "visit", parameters, strict: true } }],
      tool_choice: { type: "function", function: { name: "visit" } },
    })
    .finalMessage(),
  client.responses.stream({ model, input: question, temperature: 0, max_output_tokens: 12 }).finalResponse(),
  client.embeddings.create({ model: embedder, input: question }),
  client.chat.completions.create({ model, messages, n: 0 }).catch((error) => error),
]);

console.log(
  JSON.stringify({
    chat,
    arguments: called.tool_calls.map((call) => call.function.parsed_arguments),
    response: response.output[0].content[0].text,
    embedding: embedding.data[0].embedding,
    refusal: [refusal.status, refusal.param],
  }),
);
