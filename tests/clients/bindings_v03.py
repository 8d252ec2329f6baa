"""The official SDK 0.3. Standard input has the URL, a token and the card's key."""

import asyncio
import json
import sys

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory, create_text_message_object
from a2a.types import TaskIdParams, TaskState
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier

USAGE = "https://kagent.dev/extensions/usage/v1"


async def main(url, token, key, **_):
    seen = {}
    headers = {"Authorization": f"Bearer {token}", "X-Forwarded-For": "127.0.0.1"}
    async with httpx.AsyncClient(headers=headers, timeout=150, trust_env=False) as http:
        verify = create_signature_verifier(lambda *_: key, ["ES256"])
        card = await A2ACardResolver(http, url).get_agent_card(signature_verifier=verify)
        try:
            verify(card.model_copy(update={"description": "Another"}))
        except InvalidSignaturesError:
            seen["alteredCardRefused"] = True

        client = ClientFactory(ClientConfig(httpx_client=http)).create(card)
        async for task, update in client.send_message(create_text_message_object(content="Hi")):
            pass
        seen["text"] = "".join(part.root.text for part in task.artifacts[0].parts)
        seen["totalTokens"] = update.metadata[USAGE]["totalTokens"]
        seen["completed"] = update.final and task.status.state == TaskState.completed

        async for task, update in client.send_message(create_text_message_object(content="Wait")):
            if update is None:
                canceled = await client.cancel_task(TaskIdParams(id=task.id))
        seen["canceled"] = canceled.status.state == task.status.state == TaskState.canceled
    print(json.dumps(seen))


asyncio.run(main(**json.load(sys.stdin)))
