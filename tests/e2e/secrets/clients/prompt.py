"""Streams a reply through each official SDK, which takes every setting from the environment."""

import anthropic
import openai

messages = [{"role": "user", "content": "Say hello."}]

with anthropic.Anthropic(max_retries=0).messages.stream(
    model="m", max_tokens=9, messages=messages
) as stream:
    print(*stream.text_stream, sep="|")

chunks = openai.OpenAI(max_retries=0).chat.completions.create(
    model="m", messages=messages, stream=True
)
print(*(chunk.choices[0].delta.content for chunk in chunks), sep="|")
