// Streams a reply through each official SDK, which takes every setting from the environment.
const { Anthropic } = require("@anthropic-ai/sdk");
const { OpenAI } = require("openai");

const request = { model: "m", stream: true, messages: [{ role: "user", content: "Say hello." }] };

async function show(stream, textOf) {
  const pieces = (await Array.fromAsync(await stream)).map(textOf);
  console.log(pieces.filter(Boolean).join("|"));
}

(async () => {
  const { messages } = new Anthropic({ maxRetries: 0 });
  await show(messages.create({ ...request, max_tokens: 9 }), (event) => event.delta?.text);
  const { chat } = new OpenAI({ maxRetries: 0 });
  await show(chat.completions.create(request), (chunk) => chunk.choices[0].delta.content);
})();
