import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from .attention import attend, store

# With these extensions vLLM calls more C++ kernels than we supply, so every processor is shown without them.
torch.cpu._is_amx_tile_supported = lambda: False
torch.cpu._is_avx512_supported = lambda: False
torch.cpu._is_avx512_bf16_supported = lambda: False


class ShimPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 insists on triton-cpu; others have a Triton-free runner

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        # Never compile or warm up kernels, with or without --enforce-eager.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False
        super().check_and_update_config(vllm_config)

    @classmethod
    def import_kernels(cls):
        for kernel in KERNELS:
            setattr(torch.ops._C, kernel.__name__, kernel)

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        from vllm.v1.attention.backends import cpu_attn

        cpu_attn._get_attn_isa = lambda *a: "vec"
        cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(
            lambda c, dtype: dtype in (None, "bfloat16", "float16", *c.supported_kv_cache_dtypes))
        cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        cpu_attn.ops.cpu_attention_with_kv_cache = attend
        return super().get_attn_backend_cls(*args, **kwargs)


def requests(idx_mapping, query_start_loc):
    starts = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), starts, starts[1:], strict=False)


def init_cpu_memory_env(nodes):
    pass


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox, *_):
    assert is_neox
    cos, sin = cos_sin_cache[positions][:, None].chunk(2, -1)
    for x in (query, key):
        x = x.unflatten(-1, (-1, head_size))[..., : cos_sin_cache.shape[1]]
        lo, hi = x.chunk(2, -1)
        x.copy_(torch.cat((lo * cos - hi * sin, hi * cos + lo * sin), -1))


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_):
    store(key_cache, key, slots)
    store(value_cache, value, slots)


def gather_block_table_cpu(table, out, idx_mapping, num_blocks, _padded):
    for row, r in enumerate(idx_mapping.tolist()):
        out[row, : num_blocks[r]] = table[r, : num_blocks[r]]


def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, size, enabled, pad):
    slots.fill_(pad)
    for r, a, b in requests(idx_mapping, starts) if enabled else ():
        slots[a:b] = table[r, positions[a:b] // size] * size + positions[a:b] % size


def prepare_prefill_inputs_cpu(input_ids, following, idx_mapping, starts, tokens, prefill_len, done):
    for r, a, b in requests(idx_mapping, starts):
        if done[r] < prefill_len[r]:
            end = done[r] + b - a
            input_ids[a:b] = tokens[r, done[r] : end]
            following[..., r] = tokens[r, end] if end < prefill_len[r] else 0


def prepare_pos_seq_lens_cpu(idx_mapping, starts, done, positions, seq_lens):
    seq_lens.zero_()
    for row, (r, a, b) in enumerate(requests(idx_mapping, starts)):
        seq_lens[row] = done[r] + b - a
        positions[a:b] = torch.arange(b - a) + done[r]


def combine_sampled_and_draft_tokens_cpu(input_ids, idx_mapping, last, starts, seq_lens, prefill_len, *_):
    for row, (r, _a, b) in enumerate(requests(idx_mapping, starts)):
        if seq_lens[row] > prefill_len[r]:
            input_ids[b - 1] = last[r].item()
    return starts[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(idx_mapping, done, last, counts, sampled, num_sampled, rejected, starts, tokens, total):
    for row, r in enumerate(idx_mapping.tolist()):
        if r < 0:
            continue
        for token in sampled[row, : num_sampled[row]].tolist():
            last[r] = tokens[r, total[r]] = token
            total[r] += 1
            if counts is not None:
                counts[r, token] += 1
        done[r] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)  # always greedy


def ignored(name):  # sampling options have no effect
    def kernel(*_):
        pass
    kernel.__name__ = name
    return kernel


KERNELS = [
    init_cpu_memory_env, rotary_embedding, cpu_attn_reshape_and_cache, gather_block_table_cpu,
    compute_slot_mapping_cpu, prepare_prefill_inputs_cpu, prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu, post_update_cpu, gumbel_sample_cpu,
    *map(ignored, ("cpu_topp_sampling", "cpu_topk_sampling", "cpu_topk_topp_sampling", "apply_logit_bias_cpu")),
]
