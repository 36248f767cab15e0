"""With this folder on PYTHONPATH, PyPI's CUDA wheel of vLLM 0.35.0 runs on a CPU build of torch.

The dist-info folder beside this file registers it as a platform plugin.
"""


def register():
    """vLLM calls this while it is still being imported, so the platform is in a module of its own."""
    return "plain_cpu_platform.PlainCpu"
