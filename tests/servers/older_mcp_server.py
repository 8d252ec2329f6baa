"""A server on an older release of the official Python SDK, which redirects /mcp to /mcp/."""

import sys

from mcp.server.fastmcp import FastMCP

server = FastMCP("older", host="127.0.0.1", port=int(sys.argv[1]))


@server.tool()
def echo(message: str) -> str:
    return f"Echo: {message}"


server.run(sys.argv[2])
