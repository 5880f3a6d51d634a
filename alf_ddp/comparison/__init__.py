"""Reads run folders and compares them, without importing torch or Gymnasium."""

from alf_ddp.comparison.comparing import Comparison, compare
from alf_ddp.comparison.run_data import RunData, load_run

__all__ = ["Comparison", "RunData", "compare", "load_run"]
