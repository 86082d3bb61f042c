"""Start `tailcut up`, then run: python examples/clients/openai_client.py [URL]"""

import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1", api_key="unused")
raw = client.chat.completions.with_raw_response.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_tokens=60,
    stream=True,
)
for chunk in raw.parse():
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print(f"\n[pool {raw.headers['x-tailcut-pool']}]")
