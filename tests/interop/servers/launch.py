"""Starts the real vLLM or SGLang on a CPU, on loopback.

with vllm(folder, "--dtype", "float32") as url:
    policy = OpenAIPolicy(url, MODEL)
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support import fetch, unused_url

MODEL = "policy"  # The name under which a model is served.
CONTEXT = 8192
START_SECONDS = 900

# No usage reports, no downloads, nothing compiled, and every socket between a server's processes on loopback.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


def vllm(model, *flags, dev_mode=True, url=None):
    """A context manager that gives the server's URL. `model` is a folder, or a name that has been downloaded."""
    command = [
        *("-m", "vllm.entrypoints.cli.main", "serve", model, "--enforce-eager"),
        *("--max-model-len", CONTEXT, "--max-num-seqs", 16, "--kv-cache-memory-bytes", 1_000_000_000),
        *("--compilation-config", '{"custom_ops": ["none"]}'),
    ]
    variables = {"VLLM_SERVER_DEV_MODE": str(int(dev_mode)), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = str(int(dev_mode or "--enable-lora" in flags))
    variables["PYTHONPATH"] = str(Path(__file__).with_name("vllm_on_cpu"))
    return _serve([*command, *flags, "--served-model-name", MODEL], variables, url)


def sglang(model, *flags, url=None):
    """The same for SGLang."""
    command = [
        *("-m", "sglang.launch_server", "--model-path", model, "--device", "cpu"),
        *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--disable-overlap-schedule"),
        *("--lora-backend", "torch_native"),
        *("--context-length", CONTEXT, "--max-total-tokens", 20_000),
        *("--skip-server-warmup", "--watchdog-timeout", 3000),
    ]
    variables = {"SGLANG_USE_CPU_ENGINE": "1", "PYTHONPATH": str(Path(__file__).with_name("sglang_on_cpu"))}
    return _serve([*command, *flags, "--served-model-name", MODEL], variables, url)


def router(*workers):
    """The same for vllm-router, which sends requests to these URLs in turn. It serves SGLang too."""
    command = "-m", "vllm_router.launch_router", "--policy", "round_robin", "--worker-urls", *workers
    metrics = "--prometheus-host", "127.0.0.1", "--prometheus-port", unused_url().rpartition(":")[2]
    return _serve([*command, *metrics], {})


class Restartable(contextlib.ExitStack):
    """A server that can be killed, and started again at the same URL. `start` is `vllm` or `sglang`."""

    def __init__(self, start, model, *flags, admin_key="", **options):
        super().__init__()
        self.url, self.admin_key = unused_url(), admin_key
        self._start = lambda: start(model, *flags, url=self.url, **options)
        self.restart()

    def restart(self):
        self.close()
        self.enter_context(self._start())


@contextlib.contextmanager
def _serve(command, variables, url=None):
    url = url or unused_url()
    command = [sys.executable, *command, "--host", "127.0.0.1", "--port", url.rpartition(":")[2]]
    environment = {**os.environ, **ENVIRONMENT, **variables}
    # A server is several processes. In a session of their own, they can be ended together.
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True) as server:
        try:
            _wait_until_healthy(server, url)
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _wait_until_healthy(server, url):
    deadline = time.monotonic() + START_SECONDS
    while True:
        assert server.poll() is None, "the server ended: its output says why"
        assert time.monotonic() < deadline, f"the server was not healthy after {START_SECONDS} s"
        with contextlib.suppress(OSError):
            if fetch(url, "GET", "/health")[0] == 200:
                return
        time.sleep(0.5)
