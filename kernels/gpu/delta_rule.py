"""Runs the gated delta rule over all packed documents in one call, with flash-linear-attention's Triton kernels."""

from typing import Any

from torch import Tensor


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, cu_seqlens_cpu: Tensor
) -> Tensor:
    """`reference.delta_rule` has the shapes and the formula. With `cu_seqlens_cpu`, fla avoids a device sync."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # imported late, because it takes seconds

    options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": cu_seqlens_cpu}
    return chunk_gated_delta_rule(query, key, value, g, beta, use_qk_l2norm_in_kernel=True, **options)[0]
