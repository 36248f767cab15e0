"""One server's requests, holding one of its worlds, and MCP."""
