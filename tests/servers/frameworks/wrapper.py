"""What a team writes around a framework that has no A2A server of its own, on the official SDK."""

import os

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette


def serve(answer):
    class Executor(AgentExecutor):
        async def execute(self, context, queue):
            task = new_task_from_user_message(context.message)
            await queue.enqueue_event(task)
            updater = TaskUpdater(queue, task.id, task.context_id)
            await updater.add_artifact([new_text_part(await answer(context.get_user_input()))])
            await updater.complete()

        async def cancel(self, context, queue):
            await TaskUpdater(queue, context.task_id, context.context_id).cancel()

    port = int(os.environ["PORT"])
    card = AgentCard(
        name="wrapped",
        capabilities=AgentCapabilities(streaming=True),
        skills=[AgentSkill(id="lookup", name="lookup", description="Looks up.", tags=["test"])],
        supported_interfaces=[AgentInterface(url=f"http://localhost:{port}/", protocol_binding="JSONRPC", protocol_version="1.0")],
    )
    handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)
    uvicorn.run(Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]), port=port)
