"""The settings of a loader, and the checks that they fit together."""

from dataclasses import dataclass
from pathlib import Path

from harness.loading.backends.config import BackendConfig, DaliConfig
from harness.loading.data.config import DataConfig, FileDataConfig
from harness.loading.samplers.config import FlopBalanceConfig, NativeConfig, SamplerConfig
from harness.loading.workload import IndexContext, Workload
from harness.storage.cache import cache_folder
from harness.system.errors import InputError, UnsupportedError, require_at_least, require_one_of
from harness.system.progress import Progress


@dataclass
class LoaderConfig:
    data: DataConfig
    sampler: SamplerConfig
    backend: BackendConfig
    batch_size: int
    drop_last: bool
    seed: int
    device: str
    cache_dir: str | None
    padding: str

    def __post_init__(self) -> None:
        require_at_least("batch_size", self.batch_size, 1)
        require_at_least("seed", self.seed, 0)
        require_one_of("device", self.device, ("auto", "cpu", "cuda"))
        require_one_of("padding", self.padding, ("short", "mask", "repeat"))

    @property
    def runs_user_code(self) -> bool:
        """Whether the data comes from the user's code, which has no index and no known files."""
        return self.data.name == "custom"

    @property
    def runs_script(self) -> bool:
        """Whether the loader is that of the command after `--`, which starts only once."""
        return getattr(self.data, "command", None) is not None

    def check(self) -> None:
        """Refuse what can't work, before any work starts."""
        has_reader = isinstance(self.backend, DaliConfig) or self.runs_user_code
        if isinstance(self.sampler, NativeConfig) and not has_reader:
            raise UnsupportedError(
                f"sampler=native needs a reader that shards by itself, and backend="
                f"{self.backend.name} has none. Use sampler=distributed for torch's own order."
            )
        if self.backend.needs_gpu and self.device == "cpu":
            raise UnsupportedError(
                f"backend={self.backend.name} delivers on the GPU. Leave device=cpu out."
            )
        self.backend.check_machine()
        self.check_inputs()

    def check_inputs(self) -> None:
        """Do the part of `check` that is the same on every machine."""
        self.sampler.check()
        if self.padding == "repeat" and self._bucketed:
            raise UnsupportedError("padding=repeat can't fill a bucket's batch. Leave one out.")
        self.data.check(self.sampler.name, self._bucketed)
        cache = cache_folder(self.cache_dir)
        local = [data.resolve() for data in self.data.locations() if isinstance(data, Path)]
        if any(map(cache.resolve().is_relative_to, local)):
            raise InputError(
                f"The cache, {cache}, is inside data.path, and data folders are never written to. "
                "Set cache_dir to a folder elsewhere."
            )

    @property
    def _bucketed(self) -> bool:
        return isinstance(self.sampler, FlopBalanceConfig) and bool(self.sampler.buckets)

    def open_workload(self, progress: Progress, refresh: bool) -> Workload:
        """Return a built-in workload that is ready to be read."""
        workload = self.index_workload(progress, refresh, scanning=False)
        workload.open_copy(cache_folder(self.cache_dir), progress)
        return workload

    def index_workload(self, progress: Progress, refresh: bool, scanning: bool) -> Workload:
        """Index a built-in workload's data, or load its index from the cache."""
        balanced = isinstance(self.sampler, FlopBalanceConfig) and not self._bucketed
        balanced |= self.sampler.name == "custom"  # it may ask for the lengths
        cache, for_dali = cache_folder(self.cache_dir), isinstance(self.backend, DaliConfig)
        context = IndexContext(
            cache,
            progress,
            refresh,
            self.seed,
            balanced,
            self._bucketed,
            for_dali,
            scanning,
            isinstance(self.sampler, NativeConfig),
        )
        workload: Workload = self.data.build(context)
        assert isinstance(self.data, FileDataConfig)
        workload.notes.warnings += self.data.excluded().check_matches()
        return workload
