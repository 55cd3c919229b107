"""Many clients at once, some misbehaving. Each answer is checked against an idle server's."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import openai

FORMAT = {"type": "json_object", "schema": {"type": "array", "items": {"enum": [1, 2]}}}
EXTRAS = [
    {},
    {"n": 2},
    {"logprobs": True},
    {"response_format": FORMAT},
    {"stop": "e"},
    {"top_p": 0.5},
]
MALFORMED = [
    {"messages": []},
    {"messages": [{"role": "king", "content": 1}]},
    {"max_tokens": 0},
    {"stop": ["a"] * 99},
    {"logit_bias": {"x": 1}},
    {"top_logprobs": 99, "logprobs": True},
    {"tool_choice": "required"},
    {"response_format": {"type": "json_object", "schema": {"$ref": "#/none"}}},
]


def request_bodies(count):
    return [
        {"messages": [{"role": "user", "content": f"Count from {n}. " * (1 + n % 9)}], "seed": n}
        | {"max_tokens": 1 + n % 12, **EXTRAS[n % len(EXTRAS)]}
        for n in range(count)
    ]


async def send(client, body, stream):
    body = {"model": "any", "messages": None, "extra_body": body, "stream": stream}
    reply = await client.chat.completions.create(**body)
    if not stream:
        return {each.index: each.message.content for each in reply.choices}
    texts = {}
    async with reply:
        async for chunk in reply:
            (choice,) = chunk.choices
            texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
    return texts


async def crowd(url, requests, clients=64):
    """Returns how many requests had each outcome."""
    bodies, rng, outcomes = request_bodies(48), random.Random(0), Counter()
    left = iter(range(requests))

    async def keep_sending(client):
        for _ in left:
            n, stream, roll = rng.randrange(len(bodies)), rng.random() < 0.5, rng.random()
            if roll < 0.05:
                try:
                    await send(client, bodies[n] | rng.choice(MALFORMED), stream)
                    outcomes["wrong"] += 1
                except openai.BadRequestError:
                    outcomes["refused"] += 1
            elif roll < 0.1:
                endless = bodies[0] | {"max_tokens": 3000, "ignore_eos": True}
                with suppress(TimeoutError):
                    await asyncio.wait_for(send(client, endless, stream), rng.uniform(0, 0.3))
                outcomes["left"] += 1
            else:
                outcomes[
                    "right" if await send(client, bodies[n], stream) == expected[n] else "wrong"
                ] += 1

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        expected = [await send(client, body, stream=False) for body in bodies]
        await asyncio.gather(*(keep_sending(client) for _ in range(clients)))
    return outcomes
