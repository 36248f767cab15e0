"""TRL sends weights to a server over NCCL, which needs CUDA. Here the server reloads them from a folder."""

import shutil
import time

from safetensors.torch import save_file
from trl.generation.vllm_client import VLLMClient


def send_weights_through(folder, model_folder, patch=setattr):
    def update_named_params(client, _metadata, named_params):
        shutil.copytree(model_folder, folder, dirs_exist_ok=True)
        save_file({name: value.clone() for name, value in named_params}, folder / "model.safetensors")
        time.sleep(1)  # A real transfer takes a while, in which the other ranks must not sample.
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        client.session.post(f"{client.base_url}/collective_rpc", json=reload).raise_for_status()

    patch(VLLMClient, "init_communicator", lambda *_, **__: None)
    patch(VLLMClient, "update_named_params", update_named_params)
