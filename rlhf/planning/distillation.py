"""What distillation holds at the student's head: see `rlhf.models.divergence`."""

from rlhf.kernels.sizes import GPU_SIZES
from rlhf.models.divergence import chunk_tokens
from rlhf.planning.workload import Workload

_FP32 = 4  # bytes an element


def divergence_bytes(workload: Workload, stage: int, tokens: int, training: bool) -> float:
    """The peak of comparing the student with its teacher, in a pass of this many tokens."""
    student, teacher = sorted(workload.models, key=lambda model: not model.use.trained)
    itemsize = workload.dtype.itemsize
    scored = min(tokens, workload.rows_at_hand(training) * workload.new_tokens)
    vocabulary = max(model.use.source.vocab_size for model in workload.models)
    size = min(scored, chunk_tokens(vocabulary, GPU_SIZES))
    logits = _FP32 * vocabulary * size
    # The teacher's hidden states, and at stage 3 its gathered head, stay until the backward pass.
    held = itemsize * teacher.width * (scored + (vocabulary if stage == 3 else 0))
    weight = _FP32 * student.trained_head if training else 0  # its gradient, summed in fp32
    earlier = weight if scored > size else 0  # the sum over the chunks so far
    rounded = itemsize / _FP32
    moments = [
        3 * logits + earlier,  # both models' logits, and the temporary tensors of the divergence
        rounded * logits + earlier + weight,
        (1 + rounded) * weight if itemsize < _FP32 else weight,
    ]
    return held + max(moments)
