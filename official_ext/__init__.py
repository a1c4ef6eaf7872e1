"""Config-driven vision experiments on TensorFlow Model Garden.

Each verb of the command line is a function here. They load on first use, so that importing
the package does not import TensorFlow.
"""

from typing import TYPE_CHECKING

from official_ext.common import __version__ as __version__
from official_ext.common import environment, lazy

if TYPE_CHECKING:
    from official_ext.api.audit import AuditResult as AuditResult
    from official_ext.api.audit import audit as audit
    from official_ext.api.doctor import doctor as doctor
    from official_ext.api.evaluate import evaluate as evaluate
    from official_ext.api.experiments import check as check
    from official_ext.api.experiments import list_experiments as list_experiments
    from official_ext.api.experiments import list_recipes as list_recipes
    from official_ext.api.experiments import load_config as load_config
    from official_ext.api.export import ExportResult as ExportResult
    from official_ext.api.export import export as export
    from official_ext.api.predict import PredictResult as PredictResult
    from official_ext.api.predict import load_model as load_model
    from official_ext.api.predict import predict as predict
    from official_ext.api.report import report as report
    from official_ext.api.serve import serve as serve
    from official_ext.api.track import track as track
    from official_ext.api.train import train as train
    from official_ext.api.tune import TuneResult as TuneResult
    from official_ext.api.tune import tune as tune
    from official_ext.common.errors import DivergedError as DivergedError
    from official_ext.common.errors import ReportedError as ReportedError
    from official_ext.common.errors import StoppedBySignalError as StoppedBySignalError
    from official_ext.common.errors import UserError as UserError
    from official_ext.data.checks import Findings as Findings
    from official_ext.data.source import BadFileError as BadFileError
    from official_ext.diagnosis import Diagnosis as Diagnosis
    from official_ext.distribute.failures import RankFailedError as RankFailedError
    from official_ext.inference.predictor import Predictor as Predictor
    from official_ext.inference.tracking.tracker import Crossing as Crossing
    from official_ext.inference.tracking.tracker import TrackedFrame as TrackedFrame
    from official_ext.reporting.run_list import RunSummary as RunSummary
    from official_ext.reporting.run_list import list_runs as list_runs
    from official_ext.serving.checking import ExportCheckError as ExportCheckError
    from official_ext.training.estimate import Estimate as Estimate
    from official_ext.training.evaluator import Evaluation as Evaluation
    from official_ext.training.request import TrainResult as TrainResult

environment.set_tensorflow_defaults()

_HOMES = {
    "list_experiments": "api.experiments",
    "list_recipes": "api.experiments",
    "load_config": "api.experiments",
    "check": "api.experiments",
    "train": "api.train",
    "evaluate": "api.evaluate",
    "audit": "api.audit",
    "export": "api.export",
    "load_model": "api.predict",
    "predict": "api.predict",
    "track": "api.track",
    "serve": "api.serve",
    "list_runs": "reporting.run_list",
    "tune": "api.tune",
    "report": "api.report",
    "doctor": "api.doctor",
    "AuditResult": "api.audit",
    "Crossing": "inference.tracking.tracker",
    "Diagnosis": "diagnosis",
    "Estimate": "training.estimate",
    "Evaluation": "training.evaluator",
    "ExportResult": "api.export",
    "Findings": "data.checks",
    "PredictResult": "api.predict",
    "Predictor": "inference.predictor",
    "RunSummary": "reporting.run_list",
    "TrackedFrame": "inference.tracking.tracker",
    "TrainResult": "training.request",
    "TuneResult": "api.tune",
    "BadFileError": "data.source",
    "DivergedError": "common.errors",
    "ExportCheckError": "serving.checking",
    "RankFailedError": "distribute.failures",
    "ReportedError": "common.errors",
    "StoppedBySignalError": "common.errors",
    "UserError": "common.errors",
}
__all__ = sorted(_HOMES)
__getattr__ = lazy.attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
