"""HTTP, one server's requests, and MCP."""
