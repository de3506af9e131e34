"""The names that `import searchpolicy` gives."""

from measure.outcome import MeasureErrorNo

from .apps.reporting.writing import write_report
from .apps.service.client import ServiceClient
from .apps.torch_backend.report import torch_report
from .codegen.build import build, lower
from .codegen.sketches.predicates import (
    get_consumers,
    has_cache_write,
    is_elementwise_match,
    is_tiled,
)
from .cost.models import AnalyticModel, CostModel, PythonBasedModel, RandomModel
from .cost.xgb_model import XGBModel
from .graph.backends.backend import Backend, LayerTask
from .graph.hunter.hunter import Hunter
from .graph.hunter.suspects import diff_tactics
from .graph.hunter.verdicts import CommandCheck
from .graph.models.built import BuiltModel
from .graph.models.dispatch import ApplyHistoryBest, ApplyHistoryBestOrSample, DispatchContext
from .graph.models.in_relax import apply_tuning, extract_tasks
from .graph.models.model import Model, import_model
from .graph.options import BuildOptions
from .graph.programs.built import BuiltProgram
from .graph.programs.examples import matmul_softmax_matmul
from .graph.programs.program import Program
from .ir.schedule.state import State
from .ir.schedule.state_object import StateObject
from .ir.target import Target
from .records.cache.timing_cache import TimingCache
from .records.log_file import RecordReader, load_records, save_records
from .records.log_text import LogWarning
from .records.record import MeasureInput, MeasureResult
from .records.rewriting import distill_record_file
from .records.selection import load_best_record
from .runtime.caches import CacheState
from .runtime.executable import Executable, export
from .runtime.kernel import Kernel
from .runtime.library import load_library
from .runtime.manifest import inspect
from .runtime.varying_kernel import VaryingKernel
from .search.policy import EmptyPolicy, SearchCallback, SearchPolicy
from .search.preload import PreloadCustomSketchRule, PreloadMeasuredStates
from .search.sketch_policy import SketchPolicy
from .support.dot import dot_checks
from .support.errors import (
    ArgumentError,
    CacheError,
    CacheMiss,
    DefinitionError,
    DeviceError,
    LogError,
    MachineError,
    ModelError,
    PluginError,
    RegistryError,
    ScheduleError,
    SearchPolicyError,
    ServiceError,
    TargetError,
    TuningError,
    UsageError,
    WrongAnswerError,
)
from .tasks.compute_dag import ComputeDAG, LayoutRewriteOption, get_shape_from_rewritten_layout
from .tasks.hardware import HardwareParams
from .tasks.registry import make_workload_key, register_workload
from .tasks.task_inputs import register_task_input_check_func
from .trials.builder import LocalBuilder
from .trials.callbacks import PythonBasedMeasureCallback, RecordToFile
from .trials.runners.cluster import Cluster
from .trials.runners.emulating import EmulatingRunner
from .trials.runners.local import LocalRunner
from .trials.runners.rpc import LocalRPCMeasureContext, RPCRunner
from .tuning.options import TuningOptions
from .tuning.scheduler.task_scheduler import TaskScheduler
from .tuning.search_task import SearchTask, auto_schedule, create_task
from .tuning.short_api import load, tune

__all__ = [
    "LocalRPCMeasureContext", "RPCRunner", "DeviceError", "EmulatingRunner",
    "AnalyticModel", "ArgumentError", "ComputeDAG", "CostModel", "DefinitionError", "EmptyPolicy",
    "HardwareParams", "Kernel", "LayoutRewriteOption", "LocalBuilder", "LocalRunner", "LogError",
    "LogWarning", "MeasureErrorNo", "MeasureInput", "MeasureResult", "ModelError", "PluginError",
    "PreloadCustomSketchRule", "PreloadMeasuredStates", "PythonBasedMeasureCallback",
    "PythonBasedModel", "RandomModel", "RecordReader", "RecordToFile", "RegistryError",
    "ScheduleError", "SearchCallback", "SearchPolicy", "SearchPolicyError", "SearchTask",
    "SketchPolicy", "State", "StateObject", "Target", "TargetError", "TuningError", "TuningOptions",
    "UsageError", "XGBModel", "auto_schedule", "build", "create_task", "distill_record_file",
    "get_consumers", "has_cache_write", "is_elementwise_match", "is_tiled", "load",
    "load_best_record", "load_records", "lower", "make_workload_key",
    "register_task_input_check_func", "register_workload", "save_records", "tune",
    "get_shape_from_rewritten_layout", "Backend", "BuildOptions", "BuiltProgram", "CacheError",
    "CacheMiss", "CommandCheck", "Hunter", "LayerTask", "Program", "TimingCache", "diff_tactics",
    "dot_checks", "inspect", "matmul_softmax_matmul", "VaryingKernel", "export",
    "TaskScheduler", "ApplyHistoryBest", "ApplyHistoryBestOrSample", "DispatchContext",
    "BuiltModel", "Model", "apply_tuning", "extract_tasks", "import_model", "Cluster",
    "ServiceClient", "ServiceError", "write_report", "load_library", "MachineError",
    "WrongAnswerError", "Executable", "torch_report", "CacheState",
]  # fmt: skip
