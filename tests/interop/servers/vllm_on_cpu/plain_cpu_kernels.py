"""The functions of `vllm._cpu_ops` that a decoder needs, in plain PyTorch.

A step's tokens lie end to end in one batch. Request `i` owns those from `starts[i]` to `starts[i + 1]`, and its lasting
state is in row `slots[i]` of each table. `done` counts the tokens of a request that are already in the cache.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def requests(slots, starts):
    """Each request's slot, and where its tokens start and end in the batch."""
    starts = starts.tolist()
    return [(slot, starts[i], starts[i + 1]) for i, slot in enumerate(slots.tolist())]


@kernel
def gather_block_table_cpu(table, out, slots, *_):
    out[: len(slots)] = table[slots.long()]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, _enabled, padding):
    """Find each token's place in the cache."""
    out.fill_(padding)
    for slot, start, end in requests(slots, starts):
        blocks = table[slot, positions[start:end] // block_size]
        out[start:end] = blocks * block_size + positions[start:end] % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, _next, slots, starts, tokens, prefill_lengths, done):
    """Put the next piece of each unfinished prompt in the batch."""
    for slot, start, end in requests(slots, starts):
        if done[slot] < prefill_lengths[slot]:
            ids[start:end] = tokens[slot, done[slot] : done[slot] + end - start]


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, done, positions, lengths):
    lengths.zero_()
    for i, (slot, start, end) in enumerate(requests(slots, starts)):
        positions[start:end] = torch.arange(end - start) + done[slot]
        lengths[i] = done[slot] + end - start


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, last_sampled, starts, lengths, prefill_lengths, *_):
    """Put each request's last sampled token in the batch, and return the indices whose logits are needed."""
    for i, (slot, _start, end) in enumerate(requests(slots, starts)):
        if lengths[i] > prefill_lengths[slot]:
            ids[end - 1] = last_sampled[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(slots, done, last_sampled, counts, sampled, has_sampled, _rejected, starts, tokens, lengths):
    """Add what this step sampled to each request's state."""
    for i, (slot, start, end) in enumerate(requests(slots, starts)):
        done[slot] += end - start
        if has_sampled[i]:
            token = int(sampled[i, 0])
            last_sampled[slot, 0] = token
            tokens[slot, min(int(lengths[slot]), tokens.shape[1] - 1)] = token
            lengths[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


@kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    """Sample a token from each row: the largest of its logits plus Gumbel noise, which greedy rows do without."""
    picks = []
    for row, slot, position in zip(logits.float(), slots.tolist(), positions.tolist(), strict=True):
        if temperatures[slot] > 0:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), position)) % 2**63)
            noise = -torch.empty_like(row).exponential_(generator=generator).log()
            row = (row / temperatures[slot] if apply_temperature else row) + noise
        picks.append(row.argmax())
    return torch.stack(picks)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, *_, **__):
    """Write new keys and values to the cache, whose axes are block, head, offset and channel."""
    block_size, real = key_cache.shape[2], places >= 0
    blocks, offsets = places[real] // block_size, places[real] % block_size
    key_cache[blocks, :, offsets] = key[: len(places)][real]
    value_cache[blocks, :, offsets] = value[: len(places)][real]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    """Causal attention of each request's new tokens over all of its tokens in the cache."""
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        new = end - start
        mask = None if new in (1, length) else torch.ones(new, length, dtype=torch.bool).tril(length - new)
        attended = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            read_cache(key_cache, blocks, length),
            read_cache(value_cache, blocks, length),
            mask,
            is_causal=new == length,
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = attended[0].transpose(0, 1)


def read_cache(cache, blocks, length):
    """One request's first `length` entries, with the axes batch, head, position and channel."""
    block_size = cache.shape[2]
    used = blocks[: (length + block_size - 1) // block_size].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length]
