"""Drives an agent with the official A2A SDK and prints what it saw as JSON.

Usage: python_client.py URL TEXT, with a token on standard input.
"""

import asyncio
import json
import sys
import uuid

import httpx
from a2a.client import ClientConfig, create_client
from a2a.types import (
    GetTaskRequest,
    ListTasksRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    TaskState,
)
from google.protobuf.json_format import MessageToDict

USAGE = "https://kagent.dev/extensions/usage/v1"


async def main(url, text, token):
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, timeout=150, trust_env=False) as http:
        client = await create_client(url, ClientConfig(httpx_client=http))
        message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=text)])
        chunks = []
        async for event in client.send_message(SendMessageRequest(message=message)):
            chunks += [part.text for part in event.artifact_update.artifact.parts]
        ending = event.status_update
        stored = await client.get_task(GetTaskRequest(id=ending.task_id))
        seen = {
            "state": TaskState.Name(ending.status.state),
            "text": "".join(chunks),
            "chunks": len(chunks),
            "streamedUsage": MessageToDict(ending.metadata)[USAGE],
            "storedUsage": MessageToDict(stored.metadata)[USAGE],
            "listed": len((await client.list_tasks(ListTasksRequest())).tasks),
        }
        try:
            await client.get_task(GetTaskRequest(id="unknown"))
        except Exception as error:
            seen["unknownTask"] = type(error).__name__
    print(json.dumps(seen))


asyncio.run(main(sys.argv[1], sys.argv[2], sys.stdin.read().strip()))
