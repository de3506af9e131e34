"""Ansor's `cost_model.xgb_model` module."""

from searchpolicy.scoring.xgb_model import XGBModel

__all__ = ["XGBModel"]
