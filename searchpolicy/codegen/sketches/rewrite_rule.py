"""The base of rules that try another form of the definition."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from searchpolicy.ir.schedule.replay import apply
from searchpolicy.ir.schedule.rewriting import may_rewrite
from searchpolicy.ir.schedule.state_object import StateObject
from searchpolicy.ir.schedule.steps import Rewrite
from searchpolicy.support.errors import ScheduleError

from .rule import APPLY, APPLY_AND_SKIP_REST, PASS, Branch, Device, Rule


class RewriteRule(Rule[Device]):
    """Starts a derivation from each form that it offers, beside that of the present form."""

    def offers(self, state: StateObject) -> Iterable[Rewrite]:
        """The rewrites that may pay on this device. Any that does not apply is passed over."""
        raise NotImplementedError

    def is_always_better(self, state: StateObject) -> bool:
        """Whether the present form need not be searched, once one of the offers applies."""
        return False

    def meet_condition(self, state: StateObject, stage_id: int) -> int:
        is_first = stage_id == len(state.stages) - 1 and may_rewrite(state)
        # Custom rules expect the stages that the definition has.
        if not is_first or self.settings.has_custom_rules or not self.apply(state, stage_id):
            return PASS
        return APPLY_AND_SKIP_REST if self.is_always_better(state) else APPLY

    def apply(self, state: StateObject, stage_id: int) -> list[Branch]:
        forms = []
        for step in self.offers(state):
            with suppress(ScheduleError):
                forms.append(apply(state, step))
        return [(form, len(form.stages) - 1) for form in forms]
