"""The official SDK 1.x on one binding. Standard input has the URL, a token and the card's key."""

import asyncio
import json
import sys
import uuid

import grpc
import httpx
from a2a.client import A2ACardResolver, ClientCallContext, ClientConfig, create_client
from a2a.types import AgentCard, CancelTaskRequest, Message, Part, Role, SendMessageRequest, TaskState
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier

USAGE = "https://kagent.dev/extensions/usage/v1"


def request(text):
    return SendMessageRequest(message=Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)]))


async def main(binding, url, token, key, **_):
    seen = {"text": ""}
    async with httpx.AsyncClient(headers={"X-Forwarded-For": "127.0.0.1"}, timeout=150, trust_env=False) as http:
        verify = create_signature_verifier(lambda *_: key, ["ES256"])
        card = await A2ACardResolver(http, url).get_agent_card(signature_verifier=verify)
        altered = AgentCard()
        altered.CopyFrom(card)
        altered.description = "Another"
        try:
            verify(altered)
        except InvalidSignaturesError:
            seen["alteredCardRefused"] = True

        config = ClientConfig(
            httpx_client=http,
            grpc_channel_factory=lambda address: grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]),
            supported_protocol_bindings=[binding],
        )
        client = await create_client(card, config)
        context = ClientCallContext(service_parameters={"authorization": f"Bearer {token}"})
        async for event in client.send_message(request("Hi"), context=context):
            seen["text"] += "".join(part.text for part in event.artifact_update.artifact.parts)
        # Protobuf holds every free-form number as a double.
        total = event.status_update.metadata[USAGE]["totalTokens"]
        assert total == int(total)
        seen["totalTokens"] = int(total)
        seen["completed"] = event.status_update.status.state == TaskState.TASK_STATE_COMPLETED

        async for event in client.send_message(request("Wait"), context=context):
            if event.HasField("task"):
                task = await client.cancel_task(CancelTaskRequest(id=event.task.id), context=context)
        seen["canceled"] = task.status.state == event.status_update.status.state == TaskState.TASK_STATE_CANCELED
    print(json.dumps(seen))


asyncio.run(main(sys.argv[1], **json.load(sys.stdin)))
