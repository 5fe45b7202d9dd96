"""How much work each kind of device takes at a time."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Sizes:
    """
    Attributes:
        block_size: The tokens in a block of the paged KV cache.
        decode_steps: The most tokens of a row that are drawn before the host has read them.
        prefill_tokens: The paged sampler fills a prefill pass up to this many, and takes a longer
            prompt in chunks of this many.
        padded_prefill_tokens: The most tokens in the padded sampler's first pass.
        tile_tokens: Those that a block takes at a time, if the plan has it run in tiles.
        logit_chunk: The logits that the head holds at once.
        logit_part: The logits that one step of plain torch works on, with its temporaries.
        gathered_elements: Of the keys that plain decoding copies out of the cache at once.
        attention_call_cost: What one more call of attention costs, in scores of a query and a key.
        skips_hidden_keys: Whether torch's causal attention saves work even on short rows.
        recurrent_chunk: The tokens of a row that linear attention takes at a time.
        compile_after: The tokens × layers × hidden size over which the compiled formulas would
            save about as much time as compiling them takes.
        fewest_compiled_rows: With fewer, calling a compiled formula costs more than it saves.
    """

    block_size: int
    decode_steps: int
    prefill_tokens: int
    padded_prefill_tokens: float
    tile_tokens: int
    logit_chunk: int
    logit_part: int
    gathered_elements: int
    attention_call_cost: int
    skips_hidden_keys: bool
    recurrent_chunk: int
    compile_after: float
    fewest_compiled_rows: int


CPU_SIZES = Sizes(
    block_size=16,
    decode_steps=1,
    prefill_tokens=16384,
    padded_prefill_tokens=16384,
    tile_tokens=1024,
    logit_chunk=2**26,
    logit_part=2**19,  # this and the next stay in the processor's cache
    gathered_elements=2**20,
    attention_call_cost=2**12,
    skips_hidden_keys=False,
    recurrent_chunk=32,
    compile_after=2e9,
    fewest_compiled_rows=128,
)
GPU_SIZES = Sizes(
    block_size=128,
    decode_steps=16,
    prefill_tokens=16384,
    padded_prefill_tokens=math.inf,  # the memory plan counts that pass
    tile_tokens=8192,
    logit_chunk=2**28,
    logit_part=2**25,
    gathered_elements=2**26,
    attention_call_cost=2**19,
    skips_hidden_keys=True,
    recurrent_chunk=64,
    compile_after=1.5e10,
    fewest_compiled_rows=2,  # torch would compile again for one row
)


def state_slots(rows: int, has_turns: bool) -> int:
    """The recurrent states that a sampler holds for so many rows, with snapshots and scratch."""
    return rows + (rows if has_turns else math.ceil(rows / 8)) + 1
