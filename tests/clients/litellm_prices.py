"""Prices calls by what `cardinal prices` reads from LiteLLM's table, and by LiteLLM's own calculator."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
import litellm

MAKERS = {"openai", "anthropic", "gemini", "bedrock_converse", "mistral", "groq"}
OUTPUT_TOKENS = 1000

table = Path(litellm.__file__).with_name("model_prices_and_context_window_backup.json")
entries = json.loads(table.read_text())
models = [
    name
    for name, entry in entries.items()
    if entry.get("mode") == "chat" and entry.get("litellm_provider") in MAKERS and "input_cost_per_token" in entry
    # Its calculator would take the other entry.
    if f"{entry['litellm_provider']}/{name}" not in entries
]
printed = subprocess.run([sys.argv[1], "prices", "-f", table, "-o", "json", *models], capture_output=True, check=True)

compared, different = 0, []
for model, pricing in json.loads(printed.stdout).items():
    for input_tokens in (1000, 150_000, 300_000):
        tiers = [tier for tier in pricing.get("tiers", []) if input_tokens > int(tier["aboveInputTokens"])]
        prices = [pricing, *tiers][-1]
        cached = input_tokens // 4 if "cachedInputPerMillion" in prices else 0
        ours = (
            (input_tokens - cached) * float(prices["inputPerMillion"])
            + cached * float(prices.get("cachedInputPerMillion", 0))
            + OUTPUT_TOKENS * float(prices["outputPerMillion"])
        ) / 1e6
        usage = litellm.Usage(
            prompt_tokens=input_tokens,
            completion_tokens=OUTPUT_TOKENS,
            prompt_tokens_details={"cached_tokens": cached},
        )
        provider = entries[model]["litellm_provider"].removesuffix("_converse")
        theirs = sum(litellm.cost_per_token(model, custom_llm_provider=provider, usage_object=usage))
        compared += 1
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            different.append([model, input_tokens, ours, theirs])
print(json.dumps({"compared": compared, "different": different}))
