from langchain.agents import create_agent
from wrapper import serve


def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


graph = create_agent("anthropic:claude-sonnet-4-5", tools=[lookup])


async def answer(question):
    return (await graph.ainvoke({"messages": [("user", question)]}))["messages"][-1].text


serve(answer)
