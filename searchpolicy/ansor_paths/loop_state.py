"""Ansor's `loop_state` module."""

from searchpolicy.schedule.loops import Iterator, Stage
from searchpolicy.schedule.state import State
from searchpolicy.schedule.state_object import StateObject

__all__ = ["Iterator", "Stage", "State", "StateObject"]
