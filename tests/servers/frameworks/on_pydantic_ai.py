import os

import uvicorn
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent


def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


uvicorn.run(agent_to_a2a(Agent("openai-chat:gpt-5", tools=[lookup]), name="finder"), port=int(os.environ["PORT"]))
