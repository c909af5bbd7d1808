"""Plain-torch stand-ins for the compiled operators that vLLM's model runner calls on a CPU.

They know no speculative decoding, sliding window, ALiBi or seed of a request's own.
"""

import signal
import time
from pathlib import Path

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

#: A test writes here a rank or `all`, the seconds to lose in each layer, and maybe the fewest tokens for that.
FAULT = Path("fault").absolute()
OPERATORS = []
signal.signal(signal.SIGUSR2, lambda *_: {}["planted"])  # a test's way to raise an error between two steps


def operator(function):
    OPERATORS.append(function)
    return function


def misbehave(tokens, rank="", seconds="0", least="0"):
    until = time.monotonic() + float(seconds)
    is_meant = rank in ("all", str(torch.distributed.get_rank())) and tokens >= int(least)
    while is_meant and time.monotonic() < until and FAULT.exists():
        time.sleep(0.005)


def rows(slots, starts):
    starts = starts.tolist()
    return [(i, slot, starts[i], starts[i + 1]) for i, slot in enumerate(slots.tolist())]


@operator
def init_cpu_memory_env(*_):
    pass


@operator
def get_scheduler_metadata(*_):
    return torch.empty(0)


@operator
def gather_block_table_cpu(table, out, slots, counts, padded):
    for i, slot in enumerate(slots.tolist()):
        out[i, : counts[slot]] = table[slot, : counts[slot]]


@operator
def compute_slot_mapping_cpu(table, out, slots, starts, positions, size, enabled, pad):
    out.fill_(pad)
    for _, slot, a, b in rows(slots, starts):
        if enabled and slot >= 0:
            out[a:b] = table[slot, positions[a:b] // size].long() * size + positions[a:b] % size


@operator
def prepare_prefill_inputs_cpu(ids, _next, slots, starts, tokens, prompt_len, done):
    for _, slot, a, b in rows(slots, starts):
        if done[slot] < prompt_len[slot]:
            ids[a:b] = tokens[slot, done[slot] : done[slot] + b - a]


@operator
def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for i, slot, a, b in rows(slots, starts):
        lengths[i] = done[slot] + b - a
        positions[a:b] = torch.arange(b - a) + done[slot]


@operator
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_len, *_):
    for i, slot, _a, b in rows(slots, starts):
        if lengths[i] > prompt_len[slot]:
            ids[b - 1] = last[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@operator
def post_update_cpu(slots, done, last, counts, sampled, n_sampled, n_rejected, starts, tokens, total):
    for i, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if n_sampled[i]:
            last[slot] = tokens[slot, total[slot]] = sampled[i, 0]
            total[slot] += 1
            if counts is not None:
                counts[slot, sampled[i, 0]] += 1
        done[slot] += (0 if starts is None else starts[i + 1] - starts[i]) - n_rejected[i]


@operator
def gumbel_sample_cpu(logits, slots, temperature, *_):
    hot = (
        torch.as_tensor(
            getattr(temperature, "cpu", temperature) if not torch.is_tensor(temperature) else temperature
        )[slots]
        > 0
    )
    if hot.any():
        logits = logits - hot[:, None] * torch.empty_like(logits).exponential_().log()
    return logits.argmax(-1)


@operator
def cpu_attn_reshape_and_cache(key, value, keys, values, where, *_):
    n = (where >= 0).sum()
    block, offset = where[:n] // keys.shape[2], where[:n] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[:n], value[:n]


@operator
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, _causal, _alibi, _window, table, *_
):
    if FAULT.exists():
        misbehave(len(query), *FAULT.read_text().split())
    for i, length, a, b in rows(lengths, starts):
        blocks = table[i, : -(-length // keys.shape[2])].long()
        k, v = (t[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for t in (keys, values))
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a))
        out[a:b] = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 insists on triton-cpu, which is not on PyPI

    @classmethod
    def import_kernels(cls):
        for function in OPERATORS:
            setattr(torch.ops._C, function.__name__, function)
