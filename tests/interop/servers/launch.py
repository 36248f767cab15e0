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


def vllm(model, *flags, dev_mode=True):
    """A context manager that gives the server's URL. `model` is a folder, or a name that has been downloaded."""
    command = [
        *("-m", "vllm.entrypoints.cli.main", "serve", model, "--enforce-eager"),
        *("--max-model-len", CONTEXT, "--max-num-seqs", 16, "--kv-cache-memory-bytes", 1_000_000_000),
        *("--compilation-config", '{"custom_ops": ["none"]}'),
    ]
    variables = {"VLLM_SERVER_DEV_MODE": str(int(dev_mode)), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return _serve([*command, *flags], variables, "vllm_on_cpu")


def sglang(model, *flags):
    """The same for SGLang."""
    command = [
        *("-m", "sglang.launch_server", "--model-path", model, "--device", "cpu"),
        *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--disable-overlap-schedule"),
        *("--context-length", CONTEXT, "--max-total-tokens", 20_000),
        *("--skip-server-warmup", "--watchdog-timeout", 3000),
    ]
    variables = {"SGLANG_USE_CPU_ENGINE": "1"}
    return _serve([*command, *flags], variables, "sglang_on_cpu")


@contextlib.contextmanager
def _serve(command, variables, shim):
    url = unused_url()
    command = [sys.executable, *command, "--served-model-name", MODEL]
    command += ["--host", "127.0.0.1", "--port", url.rpartition(":")[2]]
    environment = {**os.environ, **ENVIRONMENT, **variables, "PYTHONPATH": str(Path(__file__).with_name(shim))}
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
