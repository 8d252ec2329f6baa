import os

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent


def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


port = int(os.environ["PORT"])
uvicorn.run(to_a2a(Agent(name="finder", model="gemini-2.5-flash", instruction="Find.", tools=[lookup]), port=port), port=port)
