"""An ordinary pydantic-ai agent, served over A2A. It knows nothing of Cardinal."""

import os

import uvicorn
from fasta2a import Skill
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent

agent = Agent("openai-chat:gpt-5.6-terra", instructions="You are a poet. Answer in one short sentence.")
verse = Skill(
    id="verse",
    name="Verse",
    description="Answers in a line of verse.",
    tags=["poetry"],
    input_modes=["text/plain"],
    output_modes=["text/plain"],
)
app = agent_to_a2a(agent, name="poet", skills=[verse])

if __name__ == "__main__":
    uvicorn.run(app, host=os.environ.get("HOST", "127.0.0.1"), port=int(os.environ.get("PORT", "8080")))
