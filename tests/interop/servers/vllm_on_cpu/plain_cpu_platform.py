"""vLLM's own CPU platform, with plain PyTorch in place of its compiled kernels. It runs one rank of a decoder."""

from unittest import mock

import plain_cpu_kernels
import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpu(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        """Take the runner that vLLM keeps for CPUs without Triton."""
        return True

    @classmethod
    def import_kernels(cls):
        """The wheel's compiled kernels need CUDA."""

    @classmethod
    def check_and_update_config(cls, config):
        executor = config.parallel_config.distributed_executor_backend
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # On x86, vLLM refuses to start without Triton.
            super().check_and_update_config(config)
        config.parallel_config.distributed_executor_backend = executor  # The CPU's default adds a third process.

    @classmethod
    def register_triton_kernel_overrides(cls):
        """vLLM calls this in the worker, before it builds the model."""
        from vllm import _cpu_ops
        from vllm.model_executor.layers import utils

        for kernel in plain_cpu_kernels.KERNELS:
            assert hasattr(_cpu_ops, kernel.__name__), f"this version of vLLM has no {kernel.__name__}"
            setattr(_cpu_ops, kernel.__name__, kernel)
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        utils.check_cpu_sgl_kernel = lambda *_: False
