"""The rules that say where each of `ir.rewrites` is worth a trial on a CPU."""

from __future__ import annotations

from cost_models.machine import Machine
from searchpolicy.codegen.sketches.rewrite_rule import RewriteRule

from .masked_products import DeadTiles, Symmetric
from .query_blocks import QueryBlocks
from .reductions import OnePass, UnorderedTerms
from .winograd import Winograd

REWRITE_RULES: tuple[type[RewriteRule[Machine]], ...] = (
    QueryBlocks,
    DeadTiles,
    Symmetric,
    UnorderedTerms,
    OnePass,
    Winograd,
)
