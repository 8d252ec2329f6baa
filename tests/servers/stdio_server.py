"""An MCP server on standard input and output. `slow` never answers, `die` ends the process, and `facts` tells of it."""

import json
import os
import sys

print("A banner, as many servers print.", flush=True)
cancels = 0
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    cancels += method == "notifications/cancelled"
    if "id" not in message or params.get("name") == "slow":
        continue
    if method == "initialize":
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ["die", "echo", "facts", "slow"]]}
    elif params.get("name") == "die":
        os._exit(3)
    else:
        facts = {"process": os.getpid(), "cancels": cancels, "args": sys.argv[1:], "env": dict(os.environ)}
        result = {"content": [{"type": "text", "text": json.dumps(facts if params.get("name") == "facts" else params.get("arguments"))}]}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
