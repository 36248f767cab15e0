"""Our MCP client against the official server, and the official client against our sandbox."""

import asyncio
import socket
import threading

import httpx2
import mcp
import pytest
import uvicorn
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server
from starlette.responses import JSONResponse
from starlette.routing import Route
from support import TASK_ID, eventually

from graphjin_env import Environment, GraphJinError, Pool


async def list_tools(_, params):
    page = int(params.cursor or 0) if params else 0
    tool = types.Tool(name=["echo", "fail"][page], input_schema={"type": "object"})
    return types.ListToolsResult(tools=[tool], next_cursor="1" if page == 0 else None)


async def call_tool(context, params):
    if params.name not in ("echo", "fail"):
        raise mcp.MCPError(types.INVALID_PARAMS, f"no tool {params.name}")
    await context.session.send_progress_notification("token", 1, related_request_id=context.request_id)
    user = types.TextContent(type="text", text=context.request.headers["X-User-ID"])
    return types.CallToolResult(content=[user], structured_content=params.arguments, is_error=params.name == "fail")


@pytest.fixture(params=["event stream", "json", "stateless"])
def official(request):
    """The official server where a world's endpoint would be, and the requests that it answered."""
    lease = {"episode_id": "external-1", "headers": {"X-User-ID": "7"}}
    app = Server("official", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app(
        streamable_http_path="/external/episodes/external-1/world/api/v1/mcp",
        json_response=request.param == "json",
        stateless_http=request.param == "stateless",
        custom_starlette_routes=[
            Route("/health", lambda _: JSONResponse({"workers": 1})),
            Route("/external/{rest:path}", lambda _: JSONResponse(lease), methods=["POST", "DELETE"]),
        ],
    )
    answered = []

    async def recording(scope, receive, send):
        async def record(message):
            if message["type"] == "http.response.start" and scope["path"].endswith("/mcp"):
                answered.append((scope["method"], message["status"], dict(message["headers"]).get(b"content-type")))
            await send(message)

        await app(scope, receive, record)

    server = uvicorn.Server(uvicorn.Config(recording, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as sock:
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{sock.getsockname()[1]}", request.param, answered
        server.should_exit = True
        thread.join()


def test_our_client_against_the_official_server(official):
    url, style, answered = official
    arguments = {"text": "é\n" * 100_000}
    with Pool(Environment(url, timeout=20)).lease(TASK_ID) as lease:
        assert [tool["name"] for tool in lease.tools()] == ["echo", "fail"]
        result = lease.call("echo", arguments)
        assert (result.text, result.data, result.is_error) == ("7", arguments, False)
        assert lease.call("fail").is_error
        with pytest.raises(GraphJinError, match="-32602: no tool other"):
            lease.call("other")
    assert answered[0][2].startswith(b"application/json" if style == "json" else b"text/event-stream")
    assert (answered[-1][:2] == ("DELETE", 200)) == (style != "stateless")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_against_our_sandbox(box, tasks, mode):
    async def agent(lease):
        async with (
            httpx2.AsyncClient(headers=lease.headers) as http,
            mcp.Client(streamable_http_client(lease.mcp_url, http_client=http), mode=mode) as client,
        ):
            names = [tool.name for tool in (await client.list_tools()).tools]
            assert names == ["query_catalog", "execute_graphql", "ask_graphjin_agent"]
            assert (await client.call_tool("execute_graphql", {})).is_error
            await client.call_tool("query_catalog", {"id": "table:app:main.accounts"})
            result = await client.call_tool("execute_graphql", {"query": "{ accounts { count_id } }"})
            return str(result.structured_content["data"]["accounts"][0]["count_id"])

    with Pool(box.url).lease(tasks[0]) as lease:
        episode = lease.submit(asyncio.run(agent(lease)))
    assert (episode.passed, episode.tool_calls) == (True, 2)
