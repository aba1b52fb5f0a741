"""Chooses how DALI reads a workload: with its own reader, or fed by the Python reader."""

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.external_source import ExternalSource
from harness.loading.backends.dali.planned_reader import PlannedReader
from harness.loading.backends.dali.staged_source import StagedSource
from harness.loading.backends.interface import Backend, Resources
from harness.loading.workload import Workload


def open_dali(config: DaliConfig, workload: Workload, resources: Resources) -> Backend:
    """Return the backend that leaves the most of this workload's work to DALI."""
    graphs_or_reason = workload.dali_graphs(config.device, sharded=False)
    if not isinstance(graphs_or_reason, str):
        return PlannedReader(config, graphs_or_reason, workload, resources)
    if stage := workload.dali_stage(config.device):
        return StagedSource(config, stage, resources, reason=graphs_or_reason)
    return ExternalSource(config, workload, resources, reason=graphs_or_reason)
