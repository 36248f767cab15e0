"""The servers of the manual's configuration, on one event loop, in place of the launcher and its Ray."""

import asyncio
import contextlib
import json
import os
import threading

import uvicorn
import yaml
from environment_servers.single_agent_turn_legacy.app import SingleAgentTurnLegacyEnvironmentServer
from nemo_gym.global_config import GlobalConfigDictParser
from nemo_gym.rollout_collection import RolloutCollectionConfig, RolloutCollectionHelper
from nemo_gym.server_utils import ServerClient, get_global_aiohttp_client
from omegaconf import OmegaConf
from responses_api_agents.simple_agent.app import SimpleAgent
from responses_api_models.inference_provider.app import InferenceProvider
from support import Peer, eventually, snippets, unused_url

from graphjin_env.integrations.nemo_gym import GraphJinResourcesServer

CLASSES = {
    "graphjin": GraphJinResourcesServer,
    "graphjin_agent": SimpleAgent,
    "graphjin_episodes": SingleAgentTurnLegacyEnvironmentServer,
    "policy_model": InferenceProvider,
}


class Cluster:
    """Runs all but the resources server, which each test starts. `policy(messages)` gives the model's replies."""

    def __init__(self, stack):
        self.policy = None
        self.model = stack.enter_context(contextlib.closing(Peer(self._complete)))
        provider = {"entrypoint": "app.py", "base_url": f"{self.model.url}/v1", "api_key": "unused", "model": "script"}
        self.config = yaml.safe_load(snippets("NeMo Gym", "yaml")[0])
        self.config["policy_model"] = {"responses_api_models": {"inference_provider": provider}}
        for name in CLASSES:
            self.settings(name).update(_address())
        given = OmegaConf.create(self.config | {"head_server": _address()})
        self.config = OmegaConf.to_container(GlobalConfigDictParser().parse_no_environment(given), resolve=True)
        os.environ["NEMO_GYM_CONFIG_DICT"] = json.dumps(self.config)

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        stack.callback(lambda: self.start(_close_client()).result())
        for name in list(CLASSES)[1:]:
            stack.enter_context(self.serving(name))

    def settings(self, name):
        [kind] = self.config[name].values()
        [settings] = kind.values()
        return settings

    def url(self, name):
        return f"http://127.0.0.1:{self.settings(name)['port']}"

    def app(self, name, **settings):
        """The app with the middleware that `run_webserver` adds."""
        config = CLASSES[name].model_fields["config"].annotation(**self.settings(name) | settings, name=name)
        server = CLASSES[name](config=config, server_client=ServerClient.load_from_global_config())
        app = server.setup_webserver()
        server.setup_exception_middleware(app)
        server.setup_cancellation_middleware(app)
        return app

    @contextlib.contextmanager
    def serving(self, name, **settings):
        options = {"port": self.settings(name)["port"], "log_level": "critical", "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(self.app(name, **settings), host="127.0.0.1", **options))
        running = self.start(server.serve())
        eventually(lambda: server.started)
        try:
            yield
        finally:
            server.should_exit = True
            running.result(20)

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def collect(self, rows):
        """Start NeMo Gym's collector. The future has each row's result."""

        async def run():
            marked = [row | {"_ng_rollout_index": 0, "_ng_task_index": index} for index, row in enumerate(rows)]
            runs = RolloutCollectionHelper().run_examples(marked)
            return [result for _, result in await asyncio.gather(*runs)]

        return self.start(run())

    def collect_into(self, folder, row, **options):
        """Start a whole collection, as the command does, which writes out.jsonl and the files beside it."""
        (folder / "in.jsonl").write_text(json.dumps(row) + "\n")
        paths = {"input_jsonl_fpath": str(folder / "in.jsonl"), "output_jsonl_fpath": str(folder / "out.jsonl")}
        config = RolloutCollectionConfig(upload_rollouts=False, **paths, **options)
        return self.start(RolloutCollectionHelper().run_from_config(config))

    def _complete(self, request):
        reply = self.policy(request.json["messages"])
        if isinstance(reply, dict):
            reply["choices"][0]["index"] = 0
            reply |= {"id": "completion", "object": "chat.completion", "created": 0, "model": "script"}
        return reply


def _address():
    return {"host": "127.0.0.1", "port": int(unused_url().rpartition(":")[2])}


async def _close_client():
    await get_global_aiohttp_client().close()
