"""Capture a causal language model of transformers, with its keys and values as plain tensors."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import sympy
import torch
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import is_fake

from searchpolicy.graph.samples import read_arrays
from searchpolicy.ir.definition.sizing import Sizing
from searchpolicy.support.errors import DefinitionError, UsageError, last_line

from .captured import Captured, Declared, with_tensors
from .tracing import plainly

BATCH, LENGTH, PAST = _SIZES = ("batch_size", "sequence_length", "past_length")
_CACHE_ARGUMENTS = ("cache", "past_key_values")
_EXAMPLE = f"sizes={{{LENGTH!r}: (1, 512), {PAST!r}: (0, 2047)}}"


def _cache_argument(module: torch.nn.Module) -> str | None:
    parameters = inspect.signature(module.forward).parameters
    takes_ids = "input_ids" in parameters
    return next((name for name in _CACHE_ARGUMENTS if takes_ids and name in parameters), None)


def is_decoder(module: torch.nn.Module, inputs: object, sizing: Sizing | None) -> bool:
    """Whether it is a causal model that is to keep its past, or that nothing else is known of."""
    if "transformers" not in sys.modules or not _cache_argument(module):
        return False
    is_causal = hasattr(module, "can_generate") and module.can_generate()
    wants_past = inputs is None or (sizing is not None and PAST in sizing.dims)
    return bool(is_causal and wants_past and not module.config.is_encoder_decoder)


def _within_limit(module: torch.nn.Module, sizing: Sizing | None) -> Sizing:
    """The user's sizes, whose total length is no more than the model has positions for."""
    if not sizing or not {LENGTH, PAST} <= sizing.dims.keys() <= {*_SIZES}:
        raise UsageError(
            f"A causal language model needs the ranges of its new tokens and of its past, as with "
            f"{_EXAMPLE}. Its only other size is {BATCH}. For a model with no past, give inputs=."
        )
    if any(each.low < 1 for each in sizing.ranges if each.name != PAST) or not sizing[PAST].high:
        raise UsageError(f"Only {PAST} may start at 0, and it must reach 1 or more: {_EXAMPLE}.")
    limit = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or not 0 < limit < sizing[LENGTH].high + sizing[PAST].high:
        return sizing
    if sizing[LENGTH].low + sizing[PAST].low > limit:
        raise UsageError(f"{PAST} + {LENGTH} may be at most {limit}, the model's own limit.")
    caps, total = dict(sizing.caps), frozenset([LENGTH, PAST])
    caps[total] = min(caps.get(total, limit), limit)
    ranges = {each.name: (each.low, each.high) for each in sizing.ranges}
    return Sizing.of(ranges | {"+".join(names): (0, cap) for names, cap in caps.items()}, True)


class _Step:
    """One call of the model. It takes its tensors by name, and its weights too."""

    def __init__(self, module: torch.nn.Module, logits_to_keep: int) -> None:
        self._module, self._logits_to_keep = module, logits_to_keep
        self._parameters = inspect.signature(module.forward).parameters
        self.held = dict([*module.named_parameters(), *module.named_buffers()])

    def __call__(self, values: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        model = with_tensors(self._module, {id(t): values[n] for n, t in self.held.items()})
        ids, cache = values["input_ids"], sys.modules["transformers"].DynamicCache()
        pasts = [tensor for name, tensor in values.items() if name.startswith("past_key_values.")]
        for layer, pair in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(*pair, layer)
        named = {"input_ids": ids, "use_cache": True, str(_cache_argument(model)): cache}
        if "logits_to_keep" in self._parameters:
            named["logits_to_keep"] = self._logits_to_keep
        if (mask := values.get("attention_mask")) is not None:
            named["attention_mask"] = mask
            if "position_ids" in self._parameters:  # Padding takes up no position.
                named["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        # Told that it is traced, it takes no shortcut by its data. The check runs it as it is.
        with _compiling_state_context() if is_fake(ids) else nullcontext():
            logits = model(**named, return_dict=True).logits
        if self._logits_to_keep and "logits_to_keep" not in self._parameters:
            logits = logits[:, -self._logits_to_keep :]
        layers = [cache.layers[n] for n in range(len(cache.layers))]
        return [x.clone() for x in (logits, *(t for y in layers for t in (y.keys, y.values)))]


def _pasts(step: _Step, name: str) -> Sequence[torch.Tensor]:
    """The keys and the values of one token, which show their shapes."""
    held = {key: tensor.detach().cpu() for key, tensor in step.held.items()}
    try:
        with plainly():
            _, *pasts = step({**held, "input_ids": torch.zeros(1, 1, dtype=torch.int64)})
    except Exception as error:
        raise DefinitionError(
            f"{name} does not run with a cache of keys and values: {last_line(error):.300}"
        ) from error
    if not pasts or any(x.dim() != 4 or x.shape[0] != 1 or x.shape[2] != 1 for x in pasts):
        raise DefinitionError(f"{name} keeps no keys and values of [batch, heads, length, size].")
    return pasts


def captured_decoder(
    module: torch.nn.Module, inputs: object, sizing: Sizing | None
) -> tuple[Captured, Mapping[str, object]]:
    """The model, and the samples for its check. `inputs` may also give `logits_to_keep`."""
    sizing, samples = _within_limit(module, sizing), read_arrays(inputs)
    keep = samples.pop("logits_to_keep", None)
    if keep is not None and (keep.shape or keep not in (0, 1)):
        raise UsageError(f"logits_to_keep is 1 for the last position's or 0 for all, not {keep}.")
    step = _Step(module, 1 if keep is None else int(keep))
    if missing := [name for name, tensor in step.held.items() if tensor.is_meta]:
        raise DefinitionError(f"{missing[0]} is on the meta device, so it has no values.")
    batch, length, past = symbols = sympy.symbols(_SIZES)
    batch = batch if BATCH in sizing.dims else sympy.Integer(1)

    def declared(dtype: torch.dtype, *shape: sympy.Expr | int) -> Declared:
        return Declared([*map(sympy.sympify, shape)], dtype, [*range(len(shape))])

    passed, outputs = {"input_ids": declared(torch.int64, batch, length)}, ["logits"]
    if sizing.dims.get(BATCH, 1) != 1:
        passed["attention_mask"] = declared(torch.int64, batch, past + length)
    for n, x in enumerate(_pasts(step, type(module).__name__)):
        name = f"{n // 2}.{'value' if n % 2 else 'key'}"
        passed[f"past_key_values.{name}"] = declared(x.dtype, batch, x.shape[1], past, x.shape[3])
        outputs.append(f"present.{name}")
    names = {symbol: symbol.name for symbol in symbols}
    captured = Captured(step, passed, step.held, names=names, sizing=sizing, output_names=outputs)
    return captured, samples
