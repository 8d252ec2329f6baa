from agents import Agent, Runner, function_tool
from wrapper import serve


@function_tool
def lookup(key: str) -> str:
    """Looks a key up."""
    return f"FOUND {key}"


async def answer(question):
    return (await Runner.run(Agent(name="finder", tools=[lookup]), question)).final_output


serve(answer)
