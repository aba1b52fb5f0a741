"""Chooses how DALI reads a workload: with its own operators, or fed by the Python read path."""

from harness.backends.config import DaliConfig
from harness.backends.dali.external import ExternalSource
from harness.backends.dali.planned import PlannedReader
from harness.backends.dali.staged import StagedSource
from harness.contracts.backend import Backend, Resources
from harness.contracts.workload import Workload


def open_dali(config: DaliConfig, workload: Workload, resources: Resources) -> Backend:
    graphs = workload.dali_graphs(config.device, sharded=False)
    if not isinstance(graphs, str):
        return PlannedReader(config, graphs, resources)
    if stage := workload.dali_stage(config.device):
        return StagedSource(config, stage, resources, reason=graphs)
    return ExternalSource(config, workload, resources, reason=graphs)
