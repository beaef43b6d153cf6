"""An MCP server, on standard input and output, or on the port that it is given."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test")


@server.tool()
def halve(number: int) -> int:
    """Halves an even number."""
    if number < 0:
        os._exit(1)
    if number % 2:
        raise ToolError("it is odd")
    return number // 2


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
