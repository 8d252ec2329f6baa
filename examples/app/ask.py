"""Asks an agent a question, with a budget, and says what it cost: ask.py URL QUESTION

Needs `pip install a2a-sdk`. TOKEN_FILE names the caller's token, if the agent asks for one.
"""

import asyncio
import os
import sys
import uuid
from pathlib import Path

import httpx
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest, TaskState
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped, unused-ignore]

USAGE = "https://kagent.dev/extensions/usage/v1"
BUDGET = "https://a2a-protocol.org/extensions/budget/v1"


async def ask(url: str, question: str) -> bool:
    # The kubelet replaces the token before it expires, so read it for each question.
    token_file = os.environ.get("TOKEN_FILE")
    headers = {"Authorization": f"Bearer {Path(token_file).read_text().strip()}"} if token_file else {}
    async with httpx.AsyncClient(headers=headers, timeout=60) as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        # To retry without paying twice, send this same message again.
        message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=question)])
        request = SendMessageRequest(message=message, metadata={BUDGET: {"budget": {"tokens": {"limit": 20_000}}}})
        async for event in client.send_message(request):
            # A retry opens with the task as far as it has got, which may be its end.
            for artifact in [*event.task.artifacts, event.artifact_update.artifact]:
                print("".join(part.text for part in artifact.parts), end="", flush=True)

    ending = event.task if event.HasField("task") else event.status_update
    tokens = int(MessageToDict(ending.metadata)[USAGE]["totalTokens"])
    print(f"\n{TaskState.Name(ending.status.state)}, {tokens} tokens", *(part.text for part in ending.status.message.parts))
    return bool(ending.status.state == TaskState.TASK_STATE_COMPLETED)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(ask(sys.argv[1], sys.argv[2])) else 1)
