"""The header of a plain C library, and the source of the functions that it declares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from . import c_state
from .c_functions import entry_point, packers
from .manifest import Manifest

MADE_BY = "/* Made by searchpolicy."
# In the order of their numbers, which `runtime.c` has too.
_STATUSES = """\
  {0}_OK = 0,
  {0}_UNSUPPORTED_CPU = 1, /* This CPU lacks instructions that the kernel uses. */
  {0}_BAD_SIZE = 2, /* A size is out of its range, or a sum of sizes is too large. */
  {0}_BAD_POINTER = 3, /* An array is null or misaligned, or an output overlaps another. */
  {0}_NO_MEMORY = 4, /* There was no memory for scratch space or for a state. */
  {0}_BAD_INDEX = 5, /* An input holds an index that is outside its table. */
  {0}_DAMAGED = 6 /* The library's file was cut short, and lacks some of its weights. */"""


def finder_name(manifest: Manifest) -> str:
    """The symbol of an executable's test of the CPU. See `cpu_check.lack_finder`."""
    return f"sp_find_lack_{manifest.function}"


class Export:
    """An executable's `functions` in C: `name`, a packer for each constant, and a state's.

    `handle` is the name of the type of its states, if it has any.
    """

    def __init__(self, name: str, manifest: Manifest) -> None:
        self._name, self._manifest, entry = name, manifest, entry_point(name, manifest)
        self.functions = c_state.with_own_state(entry, manifest) if manifest.state else [entry]
        self.functions += packers(name, manifest)
        self.handle = f"{name}_state" if manifest.state or c_state.held_caches(manifest) else None
        if self.handle:
            self.functions += c_state.handle_functions(self.handle, name, manifest)

    @property
    def names(self) -> list[str]:
        """All that the header declares for it."""
        macros = (macro for function in self.functions for macro in function.macros)
        return [*(f.name for f in self.functions), *filter(None, [self.handle]), *macros]

    def _typedef(self) -> str:
        return f"typedef struct {self.handle} {self.handle};\n"

    def declarations(self) -> str:
        parts = [function.declaration() for function in self.functions]
        if self.handle:
            about = f"What {self._name} keeps of one sequence. Calls on one state take turns."
            parts.insert(0, f"/* {about} */\n{self._typedef()}")
        return "\n".join(parts)

    def definitions(self) -> str:
        """It asks `cpuid` once, as a virtual machine is slow at it."""
        finder, obstacle = finder_name(self._manifest), f"sp_obstacle_{self._manifest.function}"
        parts = [
            f"const char* {finder}(void);\n"
            f"static int {obstacle}(void) {{\n  static atomic_int known;\n"
            f"  if (!known) known = {finder}() ? -1 : 1;\n"
            "  return known < 0 ? SP_UNSUPPORTED_CPU : sp_is_damaged ? SP_DAMAGED : SP_OK;\n}\n"
        ]
        parts += [self._typedef()] if self.handle else []
        parts += [c_state.own_state(self._manifest)] if self._manifest.state else []
        return "\n".join(parts + [function.definition(obstacle) for function in self.functions])


def header(prefix: str, exports: Sequence[Export]) -> str:
    """The text of `prefix`.h."""
    upper = prefix.upper()
    declarations = "\n".join(export.declarations() for export in exports)
    return f"""\
{MADE_BY} Arrays are contiguous and row-major, and may come from malloc.
   Any thread may call any function at any time. An int that one returns is a status below. */
#ifndef {upper}_H_
#define {upper}_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{
{_STATUSES.format(upper)}
}};

{declarations}
/* It must call task(data, index) for each index below count, in any order and on any threads,
   and return when all are done. */
typedef void {prefix}_parallel_for(
    void* context, int count, void (*task)(void* data, int index), void* data);

/* Run loops through your own parallel_for, or with NULL on this library's threads. They are cut
   into `threads` tasks, or with 0 as they were tuned. Call this while no kernel is running. */
void {prefix}_set_parallel_for({prefix}_parallel_for* parallel_for, void* context, int threads);

#ifdef __cplusplus
}}
#endif
#endif
"""


def source(prefix: str, exports: Sequence[Export]) -> str:
    """All of the library's C."""
    files = ["runtime.c", "state.c"] if any(export.handle for export in exports) else ["runtime.c"]
    parts = [Path(__file__).with_name(name).read_text() for name in files]
    parts.append(
        f"void {prefix}_set_parallel_for(sp_parallel_for* given, void* context, int threads) {{\n"
        "  sp_users_parallel_for = given, sp_users_context = context;\n"
        "  sp_chosen_threads = threads;\n}\n"
    )
    return "\n".join(parts + [export.definitions() for export in exports])
