"""The names and the version of the features.

Features come as an array of [stages, features, candidates]. Counts are totals over all threads.
A *body* is one pass through the innermost loops that are vectorised or unrolled.
"""

# Raise it when a name goes or changes its meaning. A saved model lists the names that it uses.
FEATURE_VERSION = 1

STAGE_FEATURES = {
    "points": "evaluations of the stage's expression",
    "repetition": "points, over those that the definition needs",
    "tasks": "iterations of the parallel loop",
    "threads": "threads kept busy, allowing for an uneven share of tasks",
    "launches": "times that the stage starts the thread pool",
    "divisions": "divisions that take a fused parallel loop apart",
    "placements": "times that the stage's own loops are entered",
    "lanes": "elements in one vector instruction",
    "auto_vectorised": "1 if vectorising is left to LLVM",
    "arithmetic": "arithmetic instructions",
    "calls": "calls of library functions",
    "branches": "conditions",
    "loads": "load instructions, after reuse in registers",
    "gathers": "lanes loaded one by one",
    "stores": "store instructions",
    "vector_stores": "those of them that store vectors",
    "scatters": "lanes stored one by one",
    "spills": "updates of results that do not fit in registers",
    "dependent_updates": "updates that wait for the one before",
    "bodies": "bodies executed",
    "loop_entries": "times that the loop around the body starts",
    "body_size": "copies of the expression in one body",
    "body_results": "registers of results in one body",
    "body_vector_loads": "vectors that one body reads",
    "body_scalar_loads": "scalars that one body reads",
    "result_stay": "bodies in a row that update the same results",
    "pack_vectors": "vectors copied into packs",
    "pack_scalars": "scalars copied into packs",
    "vector_pack_reuse": "uses of each packed element of vector operands",
    "scalar_pack_reuse": "uses of each packed element of other operands",
    "shared_packs": "packs made before the parallel loop",
    "shared_pack_bytes": "bytes of packs that one thread writes and another reads",
    "pack_bytes": "size of the packs",
    "l1_misses": "lines fetched into L1",
    "l2_misses": "lines fetched into L2",
    "l3_misses": "lines fetched from memory",
    "l1_streams": "runs of adjacent lines among the L1 misses",
    "l2_streams": "runs of adjacent lines among the L2 misses",
    "inner_loop_bytes": "cache taken by the loop around the body",
    "second_loop_bytes": "cache taken by the loop around that",
    "task_bytes": "cache taken by one parallel task",
    "loose_loads": "vector loads that are not from a pack, and so may straddle cache lines",
    "masked_loads": "those of them that need a mask, weighted by what masks cost the machine",
    "shuffles": "instructions that move lanes, to transpose a tile or to skip elements",
    "folds": "instructions that combine the partial results of lanes",
    "pack_shuffles": "instructions that transpose blocks on their way into packs",
}
