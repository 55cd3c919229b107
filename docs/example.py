"""mpirun -np 2 python docs/example.py [MODEL]"""

import sys

import spmd

llm = spmd.LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-360M-Instruct")

# Every rank makes the same calls and gets the same answers, so let one of them print.
say = print if llm.rank == 0 else lambda *_, **__: None

countries = ["France", "Japan", "Italy"]
questions = [f"What is the capital of {country}?" for country in countries]
for answer in llm.generate(questions, temperature=0, max_tokens=20):
    say(answer.text)

messages = [{"role": "user", "content": "Name a colour."}]
reply = llm.chat(messages, seed=1, max_tokens=20)
messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "Why?"}]
for text in llm.stream(messages, seed=1, max_tokens=40):
    say(text, end="", flush=True)
say()
