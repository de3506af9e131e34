"""The C functions of a model that has caches or buffers. `state.c` does their work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from measure.parts import symbol

from .c_functions import Call, Function, Parameter
from .extents import IN_C, TOLD, evaluate, possible_readings, sizes_in
from .manifest import Argument, CacheFacts, Manifest

# The functions of `state.c` that tell a driver where the buffers are, and their new values.
BUFFERS, NEXT_BUFFERS, BUFFERS_IN_PLACE = "sp_buffers", "sp_next_buffers", "sp_buffers_in_place"


def first_values_name(function: str) -> str:
    """The symbol of the address of the buffers' first values, which is followed by their sizes."""
    return f"sp_first_values_{function}"


def held_caches(manifest: Manifest) -> Sequence[CacheFacts]:
    """The caches that a handle holds. It starts empty, so it holds none if the past cannot be."""
    least = {size: low for size, (low, _) in manifest.sizes.items()}
    return () if any(evaluate([c.length for c in manifest.caches], least)) else manifest.caches


def _row_sizes(manifest: Manifest) -> list[str]:
    """The sizes on which the shape of a cache's row depends, such as the batch's."""
    rows = (manifest.arguments[cache.argument].extents[1:] for cache in held_caches(manifest))
    return [*dict.fromkeys(size for row in rows for extent in row for size in sizes_in(extent))]


def _advancing(call: Call, manifest: Manifest, caches: Sequence[CacheFacts]) -> list[str]:
    """Statements that call the model on `sp_state`, which is locked, and unlock that."""
    kernel, places = symbol(manifest.function), [cache.argument for cache in caches]
    lists = {
        "int sp_places": call.code(*places),
        "int64_t sp_lengths": call.code(*(cache.length for cache in caches)),
        "int64_t sp_sizes": call.code(*_row_sizes(manifest)),
    }
    passed = f"{kernel}, {manifest.threads}, sp_arrays, {len(call.arrays)}"
    return [
        f"extern sp_kernel {kernel};",
        *call.size_checks("sp_unlock(sp_state, SP_BAD_SIZE)"),
        *call.array_list(places),
        *(f"const {name}[] = {{{values}}};" for name, values in lists.items()),
        f"int sp_status = sp_advance(sp_state, sp_places, sp_lengths, sp_sizes, {passed});",
        "return sp_unlock(sp_state, sp_status);",
    ]


def own_state(manifest: Manifest) -> str:
    """The C that defines the one state of the process, for calls that give no handle.

    At exit, another thread may be in a call. So it is freed only if it can be locked, for good.
    """
    first, state = first_values_name(manifest.function), f"sp_state_{manifest.function}"
    return (
        f"extern const struct sp_first_values {first};\n"
        f"static struct sp_state {state} = {{&{first}}};\n"
        f"__attribute__((destructor)) static void {state}_end(void) {{\n"
        f"  if (sp_try_lock(&{state})) sp_drop_memory(&{state});\n}}\n"
    )


def with_own_state(entry: Function, manifest: Manifest) -> list[Function]:
    """The entry point of a model that has buffers, and its reset."""
    state, call = f"&sp_state_{manifest.function}", Call(manifest.arguments, manifest)
    about = [f"{entry.about[0]} It keeps state from call to call, so calls take turns."]
    body = [f"struct sp_state* sp_state = sp_lock({state});", *_advancing(call, manifest, ())]
    rewinds = f"Puts the state of {entry.name} back to its first values."
    return [
        replace(entry, about=[*about, *entry.about[1:]], body=body),
        Function(f"{entry.name}_reset", [rewinds], [], [f"return sp_reset({state});"]),
    ]


def _run(handle: str, name: str, manifest: Manifest) -> Function:
    """The entry point on a handle, which supplies the caches and the sizes that they tell."""
    call, caches = Call(manifest.arguments, manifest), held_caches(manifest)
    pasts = [Argument("", (), "", False, extents=(cache.length,)) for cache in caches]
    body = [
        "if (!sp_handle) return SP_BAD_POINTER;",
        "struct sp_state* sp_state = sp_lock(sp_handle);",
    ]
    notes = {}
    for size, number, _, formula in possible_readings(pasts, manifest.sizes):
        rows = {TOLD: f"sp_state->caches[{number}].rows"}
        (value,) = evaluate([formula], call.variables | rows, IN_C)
        body.append(f"int64_t {call.variables[size]} = {value};")
        notes[size] = f"{'is' if formula == TOLD else 'follows from'} the state's length, "
    hidden: set[int | str] = {*notes, *(cache.argument for cache in caches)}
    notes |= dict.fromkeys(_row_sizes(manifest), "stays the same until the state is empty again, ")
    about = f"As {name}, but on this state. A call that fails leaves it as it was."
    if caches:
        length = call.text(manifest.arguments[caches[0].argument].taken[0])
        about += f" Any other makes its length {length}."
    arrays = [call.described(n) for n in range(len(call.arrays)) if n not in hidden]
    return Function(
        f"{handle}_run",
        [about, *arrays, *call.described_sizes(notes)],
        [Parameter(f"{handle}*", call.spare_name, "sp_handle"), *call.parameters(hidden)],
        [*body, *_advancing(call, manifest, caches)],
    )


def handle_functions(handle: str, name: str, manifest: Manifest) -> list[Function]:
    """The functions of the type `handle`, which is one sequence's state in the model `name`."""
    state = Parameter(f"{handle}*", "state", "sp_handle")
    read, made = (
        replace(state, kind=f"const {handle}*"),
        Parameter(f"{handle}**", "made", "sp_made"),
    )
    caches, sizes = len(held_caches(manifest)), len(_row_sizes(manifest))
    first = f"&{first_values_name(manifest.function)}" if manifest.state else "NULL"

    def function(
        role: str, about: str, parameters: list[Parameter], call: str, result: str = "int"
    ) -> Function:
        body = [f"{call};" if result == "void" else f"return {call};"]
        return Function(f"{handle}_{role}", [about], parameters, body, {}, result, guarded=False)

    functions = [
        function(
            "create",
            "Makes a state as the model starts with. After a failure, *made is NULL.",
            [made],
            f"sp_create(sp_made, {first}, {caches}, {sizes})",
        ),
        _run(handle, name, manifest),
        function(
            "reset", "Makes it as it was when it was created.", [state], "sp_reset(sp_handle)"
        ),
        function(
            "copy",
            "Makes another with the same contents, as to continue one prompt in two ways.",
            [read, made],
            "sp_copy(sp_handle, sp_made)",
        ),
        function("free", "It takes NULL too.", [state], "sp_destroy(sp_handle)", "void"),
    ]
    if caches:
        about = "The positions that its caches hold, or -1 for NULL."
        functions.insert(2, function("length", about, [read], "sp_length(sp_handle)", "int64_t"))
    if caches and not manifest.state:  # Buffers cannot be taken back.
        about, kept = "Keeps only its first positions.", Parameter("int64_t", "length", "sp_rows")
        cut = function("truncate", about, [state, kept], "sp_truncate(sp_handle, sp_rows)")
        functions.insert(3, cut)
    return functions
