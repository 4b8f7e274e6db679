"""The configs of the Hopper kernels. They follow from the head sizes and the rules, and never from a length."""

from tilewright.kernels.attention.arguments import AttentionArguments, AttentionBackwardArguments
from tilewright.kernels.attention.hopper.gradients import BackwardConfig
from tilewright.kernels.attention.hopper.rows import padded
from tilewright.kernels.attention.hopper.stream import StreamConfig
from tilewright.kernels.tile.mma.wgmma import WGMMA_ROWS

# With heads of 64 the softmax takes as long as the MMAs, so more warpgroups pay. Which is best depends on how well its
# tiles fit the lengths.
_NARROW = StreamConfig(3, keys=128, k_stages=4, v_stages=4, q_buffers=2)
_NARROW_PAIR = StreamConfig(2, keys=128, k_stages=4, v_stages=4, q_buffers=2, q_in_registers=True)
_NARROW_TALL = StreamConfig(4, keys=64, k_stages=4, v_stages=4, q_buffers=2)


def forward_configs(args: AttentionArguments) -> list[StreamConfig]:
    """Returns the configs for many queries and then the one for decoding."""
    size, is_plain = padded(max(args.traits.dim, args.traits.value_dim)), args.user_function is None
    if size == 64 and (args.has_mask or not is_plain):
        configs = [_NARROW_PAIR]
    elif size == 64:
        configs = [_NARROW, _NARROW_PAIR, _NARROW_TALL] if args.rules.after is None else [_NARROW]
    elif size == 128:
        has_room = args.function.score_mod is None and not args.score_args
        configs = [StreamConfig(2, keys=128, k_stages=2, v_stages=3, q_in_registers=has_room, takes_turns=False)]
    else:
        configs = [StreamConfig(2, keys=64 if size == 256 else 80, k_stages=2, v_stages=2)]

    # Up to heads of 128, two blocks fit on a multiprocessor. So under PDL one launch starts while another ends. Heads
    # of 64 take twice the stages, which keeps as many bytes in flight and a third block off the multiprocessor.
    stages = 6 if size == 64 else 3
    group = 1 if args.mask_varies[1] else args.heads // args.kv_heads
    heads = min(1 << max(group - 1, 0).bit_length(), WGMMA_ROWS)
    return [*configs, StreamConfig(1, keys=64, k_stages=stages, v_stages=stages, stages_output=False, heads=heads)]


def backward_configs(args: AttentionBackwardArguments) -> list[tuple[BackwardConfig, StreamConfig | None]]:
    """Returns pairs of a config for dK and dV, and one for dQ if that has a kernel of its own, as the first has."""
    size = padded(max(args.traits.dim, args.traits.value_dim))
    if size > 128:
        of_queries = StreamConfig(2, keys=64, k_stages=2, v_stages=1, stages_output=False, takes_turns=False)
        return [(BackwardConfig(queries=64, stages=2, is_wide=True), of_queries)]
    if size == 64:
        of_queries = StreamConfig(2, keys=128, k_stages=3, v_stages=3, q_buffers=2, takes_turns=False)
        of_keys = BackwardConfig(queries=128, stages=3, kv_buffers=2)
        fused = BackwardConfig(queries=128, stages=2, width=64, kv_buffers=2, takes_turns=True)
    else:
        of_queries = StreamConfig(2, keys=128, k_stages=2, v_stages=2, takes_turns=False)
        of_keys = BackwardConfig(queries=64, stages=3)
        fused = BackwardConfig(queries=64, stages=3, width=128, dq_lag=1)
    return [(of_keys, of_queries)] if args.rules.is_deterministic else [(of_keys, of_queries), (fused, None)]
