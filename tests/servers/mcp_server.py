"""An MCP server on the official SDK. Usage: mcp_server.py HOST PORT"""

import asyncio
import sys

from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

server = MCPServer("pods")
deleted = []


@server.tool()
def delete_pod(name: str) -> str:
    """Deletes a pod."""
    deleted.append(name)
    return f"deleted {name}"


@server.tool()
def list_deleted() -> str:
    """Names the pods that were deleted."""
    return ",".join(deleted)


host, port = sys.argv[1], int(sys.argv[2])
security = TransportSecuritySettings(allowed_hosts=[f"{host}:{port}"])
asyncio.run(server.run_streamable_http_async(host=host, port=port, transport_security=security))
