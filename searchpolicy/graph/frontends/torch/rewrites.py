"""Our own decompositions, where torch has none or its own departs from what the operator does."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache, partial

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.node import Argument

from .fast_paths import encoder_layer, multi_head_attention
from .running import Table

aten, F = torch.ops.aten, torch.nn.functional


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return _wide(values).reshape(-1, *[1] * (x.dim() - 2))


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * _by_channel(scale, x)
    return x if bias is None else x + _by_channel(bias, x)


def _standardised(x: Tensor, across_batch: bool, eps: float) -> Tensor:
    """Normalise each channel by a group norm, which stays accurate at a large mean."""
    rows = x.transpose(0, 1).contiguous()[None] if across_batch else x.contiguous()
    batch, channels = rows.shape[:2]
    area = rows.numel() // (batch * channels)
    result = torch.native_group_norm(rows, None, None, batch, channels, area, channels, eps)[0]
    return result[0].transpose(0, 1).contiguous() if across_batch else result


def _tracking_norm(
    across_batch: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = False,
) -> Tensor:
    """A batch norm or an instance norm. Their schemas do not say that they change arguments."""
    wide = _wide(x)
    if not training:
        scale = torch.rsqrt(_wide(var) + eps) * (1 if weight is None else weight)
        return _affine(wide - _by_channel(mean, x), scale, bias).to(x.dtype)
    dims = range(2, x.dim())
    seen = torch.var_mean(wide, [0, *dims] if across_batch else [*dims], keepdim=True)
    for running, new in zip((var, mean), seen, strict=True):
        if running is not None:
            running.copy_(momentum * new.mean(0).reshape(-1) + (1 - momentum) * _wide(running))
    return _affine(_standardised(wide, across_batch, eps), weight, bias).to(x.dtype)


def _native_batch_norm(x: Tensor, *arguments: Argument) -> tuple[Tensor, Tensor, Tensor]:
    """A batch norm that also returns the batch's mean and its inverse deviation."""
    result, (*_, training, _, eps) = _tracking_norm(True, x, *arguments), arguments
    if not training:
        return result, x.new_zeros(0), x.new_zeros(0)
    var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    return result, mean, torch.rsqrt(var + eps)


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return F.one_hot(index)
    # As a look-up, a class that is out of range is an index that is.
    classes = torch.arange(num_classes)
    return (torch.embedding(classes[:, None], index) == classes).long()


def _isin(x: Tensor, among: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    return (x[..., None] == among.reshape(-1)).any(-1) != invert


def _batch_norm_at_inference(*arguments: Argument) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, momentum, eps = arguments
    return _native_batch_norm(*tensors, False, momentum, eps)


def _functional_norm(
    across_batch: bool,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    **mode: bool,
) -> Tensor:
    """The same as `torch.nn.functional` hands it on. `mode` says whether to use the input's."""
    (training,), tensors = mode.values(), (weight, bias, running_mean, running_var)
    return _tracking_norm(across_batch, input, *tensors, training, momentum, eps)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=has_groups
    )


@cache
def whole_attention() -> Table:
    """Replacements that keep attention as one operator. torch's own is gone before it is traced."""
    name = "searchpolicy_import::attention"
    torch.library.define(name, torch.library.infer_schema(_attention, mutates_args=()))
    torch.library.impl(name, "default", _attention)
    torch.library.register_fake(name, _attention)

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        tensors = query, key, value, attn_mask
        if dropout_p or any(type(n) is int and not n for x in tensors[:3] for n in x.shape):
            settings = {"scale": scale, "enable_gqa": enable_gqa}
            return F.scaled_dot_product_attention(*tensors, dropout_p, is_causal, **settings)
        return torch.ops.searchpolicy_import.attention(*tensors, is_causal, scale, enable_gqa)

    given = aten.scaled_dot_product_attention.default, F.scaled_dot_product_attention
    return dict.fromkeys(given, attention)


@cache
def before_functionalising() -> Table:
    """Replacements for operators that the program itself calls. They may change arguments."""
    recurrent = get_decompositions([aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu])
    return {
        **recurrent,
        aten.batch_norm.default: partial(_tracking_norm, True),
        aten.instance_norm.default: partial(_tracking_norm, False),
        aten.native_batch_norm.default: _native_batch_norm,
        aten._native_batch_norm_legit.default: _native_batch_norm,
        aten._native_batch_norm_legit_no_training.default: _batch_norm_at_inference,
        aten.isin.Tensor_Tensor: _isin,
        aten.one_hot.default: _one_hot,
        aten._native_multi_head_attention.default: multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
        F.batch_norm: partial(_functional_norm, True),
        F.instance_norm: partial(_functional_norm, False),
        torch.batch_norm: partial(_tracking_norm, True),
        torch.instance_norm: partial(_tracking_norm, False),
        torch.native_batch_norm: _native_batch_norm,
    }


_BEYOND_CORE = (
    "_batch_norm_no_update", "_native_batch_norm_legit", "_native_batch_norm_legit_functional",
    "addmv", "bucketize", "dist", "grid_sampler_2d", "ldexp", "logsumexp", "narrow_copy",
    "native_dropout", "permute_copy", "special_ndtr", "unbind_copy",
)  # fmt: skip
# Their arguments are seldom data, so torch computes them itself when the model is imported.
_LEFT_WHOLE = ("eye", "linspace", "logspace", "hann_window")


def decompositions(converted: Collection[str]) -> Table:
    """Decompositions of all the other operators, but for those that are `converted` whole."""
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(aten, name) for name in _BEYOND_CORE])
    whole = {*converted, *_LEFT_WHOLE}
    return {op: rule for op, rule in table.items() if op.overloadpacket.__name__ not in whole}
