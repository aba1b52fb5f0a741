"""The typed shape of a config, which makes a wrong key or value fail at once."""

from dataclasses import dataclass, field

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from harness.adapters.config import CustomConfig
from harness.config.secrets import command_to_show
from harness.config.settings import (
    AuditConfig,
    MeasureConfig,
    ReportConfig,
    ScanConfig,
    SlurmConfig,
    TuneConfig,
    WandbConfig,
    WatchConfig,
)
from harness.loading.backends.config import DaliConfig, TorchConfig
from harness.loading.component import ComponentConfig
from harness.loading.config import LoaderConfig
from harness.loading.data.bdd_video.config import BddVideoConfig
from harness.loading.data.image_folder.config import ImageFolderConfig
from harness.loading.data.motion.config import MotionConfig
from harness.loading.data.pinyin_stream.config import PinyinConfig
from harness.loading.data.zoe_mix.config import ZoeMixConfig
from harness.loading.samplers.config import (
    ChunkedConfig,
    CustomSamplerConfig,
    FlopBalanceConfig,
    NativeConfig,
    SamplerConfig,
)
from harness.system.errors import InputError, require_at_least
from harness.system.user_code import check_reference


@dataclass
class Config(LoaderConfig):
    """All the settings of a run: the loader's, and the tasks'. conf/config.yaml explains each."""

    task: ComponentConfig
    ranks: int
    nodes: int
    resume: bool
    parallel: int
    measure: MeasureConfig
    audit: AuditConfig
    scan: ScanConfig
    tune: TuneConfig
    profile: bool
    baseline: str | None
    baseline_tolerance: float
    wandb: WandbConfig
    report: ReportConfig
    slurm: SlurmConfig | None = None
    watch: WatchConfig = field(default_factory=lambda: WatchConfig(None, None, None))

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("ranks", self.ranks, 1)
        require_at_least("nodes", self.nodes, 1)
        if not 0 <= self.baseline_tolerance < 1:
            raise InputError(
                f"baseline_tolerance={self.baseline_tolerance} is out of range: it is a share, "
                "such as 0.05 for 5%."
            )

    def check_inputs(self) -> None:
        super().check_inputs()
        if self.measure.step:
            check_reference("measure.step", self.measure.step)


_SCHEMAS = {
    "config": Config,
    "task": ComponentConfig,
    "bdd_video": BddVideoConfig,
    "zoe_mix": ZoeMixConfig,
    "motion": MotionConfig,
    "image_folder": ImageFolderConfig,
    "pinyin_stream": PinyinConfig,
    "sampler": SamplerConfig,
    "chunked": ChunkedConfig,
    "flop_balance": FlopBalanceConfig,
    "custom_sampler": CustomSamplerConfig,
    "native": NativeConfig,
    "torch": TorchConfig,
    "custom": CustomConfig,
    "dali": DaliConfig,
}


def register_schemas() -> None:
    """Give Hydra the dataclasses and the resolvers that the files in conf/ refer to."""
    OmegaConf.register_new_resolver(
        "harness_if", lambda on, yes, no: yes if on else no, replace=True
    )
    OmegaConf.register_new_resolver(
        "harness_is_custom", lambda name: name == "custom", replace=True
    )
    OmegaConf.register_new_resolver("harness_command", command_to_show, replace=True)
    # Hydra's store is global. A group of our own keeps these from a host program's groups.
    for name, schema in _SCHEMAS.items():
        ConfigStore.instance().store(name, schema, group="hydra/harness_schema", provider="harness")
