"""A virtual CUDA device, so that tests run the GPU code of rlhf, DeepSpeed and transformers.

Tensors stay in CPU memory, and a mark on their storage makes them report `cuda`. As on a GPU, these
raise: mixed devices, `.numpy()` on a device tensor, a CPU tensor in an NCCL group, a host wait
during graph capture, and holding more than the card's memory (`torch.OutOfMemoryError`).
Triton kernels run in its interpreter, apart from those with stand-ins (see `triton_kernels`).
`torch.compile` leaves a function as it is. CONTRIBUTING.md says what the device cannot show.

The device cannot be removed from a process, and must be there before DeepSpeed is imported. So
pytest's own process never has it. There are three ways to get it:

    on_virtual_gpus(2, function, *args, memory=2**30)   # each rank's result, like `on_ranks`
    job = VirtualJob(2, function, *args, gpus=1)        # a `Job`: wait, kill, output, results

    subprocess.run(command, env=os.environ | environment(gpus=2))   # and all its Python children

    install(gpus=1, memory=24 * 2**30)                  # this process; call again for another card

All take the fields of `Card`: `gpus`, `memory` and `fake_ranks`. A process with the device reads
`counters` (see `Counters`), and starts them afresh with `counters.reset()`. Memory is also reported
by torch's own `memory_allocated`, `max_memory_allocated` and `mem_get_info`.
"""

from tests.support.cuda.installation import install
from tests.support.cuda.processes import VirtualJob, environment, on_virtual_gpus
from tests.support.cuda.state import Card, counters

__all__ = ["Card", "VirtualJob", "counters", "environment", "install", "on_virtual_gpus"]
