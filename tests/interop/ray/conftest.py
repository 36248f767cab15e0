"""A local Ray that talks to nothing but loopback."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Ray reads these when it is imported. Without cluster support, it binds to 127.0.0.1 and probes for no other address.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")


@pytest.fixture(scope="session", autouse=True)
def local_ray():
    import ray

    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, because Ray puts Unix sockets under it
    # Unless this file exists, Ray asks the cloud metadata addresses where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    here = Path(__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, (here, here.parents[1], here.parents[2]))))
        try:
            context = ray.init(
                address="local",
                num_cpus=2,
                num_gpus=0,
                resources={"TPU": 0},  # detecting a TPU also asks a metadata address
                object_store_memory=100 * 2**20,
                include_dashboard=False,
                _temp_dir=str(home),
            )
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
            shutil.rmtree(home, ignore_errors=True)
