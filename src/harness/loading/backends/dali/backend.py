"""Chooses how DALI reads a workload: with its own operators, or fed by the Python read path."""

from harness.loading.backends.config import DaliConfig
from harness.loading.backends.dali.external import ExternalSource
from harness.loading.backends.dali.planned import PlannedReader
from harness.loading.backends.dali.staged import StagedSource
from harness.loading.backends.interface import Backend, Resources
from harness.loading.workload import Workload


def open_dali(config: DaliConfig, workload: Workload, resources: Resources) -> Backend:
    graphs = workload.dali_graphs(config.device, sharded=False)
    if not isinstance(graphs, str):
        return PlannedReader(config, graphs, resources)
    if stage := workload.dali_stage(config.device):
        return StagedSource(config, stage, resources, reason=graphs)
    return ExternalSource(config, workload, resources, reason=graphs)
