"""`task=preview`: write a workbook that shows what a mix holds."""

from contextlib import closing
from pathlib import Path

from harness.config.schema import Config
from harness.loading.component import ComponentConfig
from harness.report.terminal import TerminalProgress, console, plain
from harness.storage.outputs import free_path, require_replaceable
from harness.system.errors import InputError


def preview(task: ComponentConfig, config: Config, folder: Path) -> None:
    if config.data.name != "zoe_mix":
        raise InputError("task=preview shows a mix of conversations. Add data=zoe_mix.")
    path = Path(config.report.out or free_path(folder / "preview.xlsx")).expanduser().absolute()
    if path.suffix.lower() != ".xlsx":
        raise InputError(f"report.out={path} must end in .xlsx.")
    require_replaceable(path, "Move it, or set another report.out.")
    config.check_inputs()

    # These are slow to import, so they come after the checks.
    from harness.loading.data.zoe_mix.preview import write_preview
    from harness.loading.data.zoe_mix.workload import ZoeMix

    with closing(TerminalProgress()) as progress:
        workload = config.open_workload(progress, refresh=True)
    assert isinstance(workload, ZoeMix)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_preview(workload, path)
    console().print(plain(f"Preview: {path}"))
