"""Choose this rank's device, and find out why a GPU in the machine can't be used."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import torch

from rlhf.errors import first_line

_PCI_DEVICES, _DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor, and the start of a PCI class


def choose_device() -> torch.device:
    """The GPU of this local rank, which becomes torch's current one, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes this as the GPU's index
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).name if device.type == "cuda" else "the CPU"


def gpu_identity(device: torch.device) -> str:
    """The same text for ranks on the same GPU, whatever index each sees it at. Empty on a CPU."""
    if device.type != "cuda":
        return ""
    gpu = torch.cuda.get_device_properties(device)
    # NCCL takes the MIG instances of a card for one GPU, though each has a UUID of its own.
    return f"MIG on {socket.gethostname()}" if "MIG" in gpu.name else str(gpu.uuid)


def why_gpu_is_unused() -> str | None:
    """For a process on the CPU. None if the machine has no GPU, or the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _has_nvidia_card():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return first_line(error).split(". ")[0].rstrip(".")
    return "torch finds no CUDA device"


def _has_nvidia_card() -> bool:
    """The PCI bus lists a card even without a driver. Some sandboxes show only its device file."""
    for entry in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((entry / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
                return True
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))
