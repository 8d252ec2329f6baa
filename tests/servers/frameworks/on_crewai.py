"""CrewAI, behind the official SDK for A2A 0.3."""

import os

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard
from a2a.utils import new_agent_text_message
from crewai import Agent, Crew, Task
from crewai.tools import tool


@tool("lookup")
def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


class Executor(AgentExecutor):
    async def execute(self, context, queue):
        agent = Agent(role="Finder", goal="Find.", backstory="It finds.", llm="gpt-4o", tools=[lookup])
        task = Task(description=context.get_user_input(), expected_output="A word.", agent=agent)
        result = await Crew(agents=[agent], tasks=[task]).kickoff_async()
        await queue.enqueue_event(new_agent_text_message(result.raw))

    async def cancel(self, context, queue):
        pass


port = int(os.environ["PORT"])
card = AgentCard(
    name="finder",
    description="Finds.",
    version="1",
    url=f"http://localhost:{port}/",
    capabilities=AgentCapabilities(),
    skills=[],
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
)
uvicorn.run(A2AStarletteApplication(card, DefaultRequestHandler(Executor(), InMemoryTaskStore())).build(), port=port)
