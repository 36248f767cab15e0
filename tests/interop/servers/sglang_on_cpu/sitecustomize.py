"""With this folder on PYTHONPATH, PyPI's SGLang 1.0.1 runs on a CPU build of torch.

SGLang has its own attention and sampling in plain PyTorch, but imports its kernels and torchvision all the same.
Those imports get blank modules.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
import types
from unittest import mock

ABSENT_PACKAGES = ("sgl_kernel", "torchvision")


class Blank(types.ModuleType):
    """A package that has every name."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class BlankFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives blanks to SGLang alone, because transformers must go on finding these packages absent."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ABSENT_PACKAGES and importing_module().startswith("sglang"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Blank(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            add_operators()
            ignore_pinning()


def importing_module():
    """The name of the module whose import led to the call of `find_spec`."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith(("importlib", "_frozen")):
        frame = frame.f_back
    return frame.f_globals["__name__"]


def add_operators():
    import torch

    def seeded_noise(seeds, positions, columns):
        """For each request, a random 32-bit number for each token, which its seed and position decide."""
        keys = zip(seeds.tolist(), positions.tolist(), strict=True)
        generators = [torch.Generator().manual_seed(hash(key) % 2**63) for key in keys]
        return torch.stack([torch.randint(2**32, columns.shape, generator=generator) for generator in generators])

    operators = torch.ops.sgl_kernel
    operators.murmur_hash32_cpu = types.SimpleNamespace(default=seeded_noise)
    # These two set up threads, and are called only on a CPU with AMX.
    operators.init_cpu_threads_env = operators.initialize = lambda *_: None


def ignore_pinning():
    """Its LoRA layers ask for pinned memory, which a CPU build refuses."""
    import torch

    def unpinned(make):
        return functools.wraps(make)(lambda *arguments, pin_memory=False, **options: make(*arguments, **options))

    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in "tensor", "zeros", "empty":
        setattr(torch, name, unpinned(getattr(torch, name)))


sys.meta_path.append(BlankFinder())
# This module of SGLang's needs the real torchvision as soon as it is imported.
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = Blank("images")
