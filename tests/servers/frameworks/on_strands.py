import os

from strands import Agent, tool
from strands.multiagent.a2a import A2AServer


@tool
def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


def agent(_context):
    return Agent(name="finder", description="Finds.", tools=[lookup], callback_handler=None)


A2AServer(agent_factory=agent, port=int(os.environ["PORT"])).serve()
