"""Counts chat requests as SmolLM2 does: a JSON request a line in, its prompt's tokens a line out.

Usage: count_tokens.py TOKENIZER_JSON
"""

import json
import sys
from typing import Any

from tokenizers import Tokenizer


def prompt(request: dict[str, Any]) -> str:
    """The model's chat template, with tools and calls as JSON, as templates that have them do."""
    text = json.dumps(request["tools"], ensure_ascii=False) if "tools" in request else ""
    for message in request["messages"]:
        calls = "".join(json.dumps(call["function"]) for call in message.get("tool_calls", []))
        text += f"<|im_start|>{message['role']}\n{message['content'] or ''}{calls}<|im_end|>\n"
    return text + "<|im_start|>assistant\n"


tokenizer = Tokenizer.from_file(sys.argv[1]).compile()
for line in sys.stdin:
    print(len(tokenizer.encode(prompt(json.loads(line))).ids), flush=True)
