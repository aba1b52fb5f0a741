"""Runs the way to a GPU on a CPU: torch's own pin thread, and then copies to the `meta` device.

A meta tensor has a shape and no values. So reading one on the host raises, where a GPU would make
the host wait, and a field that was never copied stands out.
"""

import sys
import threading
from types import SimpleNamespace

import torch

from harness.loading.assembly import choose_device

META = torch.device("meta")


def pretend_to_pin(monkeypatch):
    """Make DataLoaders pin. Return the threads that did, and the GPUs that pin threads chose."""
    seen = SimpleNamespace(threads=set(), gpus=[], current_gpu=0)

    def pin(tensor):
        seen.threads.add(threading.current_thread().name)
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    for name, function in {
        "is_available": lambda: True,
        "current_accelerator": lambda *_, **__: torch.device("cuda"),
        "current_device_index": lambda: seen.current_gpu,
        "set_device_index": seen.gpus.append,
    }.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    return seen


def deliver_to(device, monkeypatch):
    """Make every loader that is not told `device=cpu` deliver to this device."""

    def choose(config, placement):
        return torch.device("cpu") if config.device == "cpu" else device

    for name, module in list(sys.modules.items()):
        if name.startswith("harness.") and vars(module).get("choose_device") is choose_device:
            monkeypatch.setattr(module, "choose_device", choose)
