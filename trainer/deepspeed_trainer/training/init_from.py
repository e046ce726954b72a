"""Finds the weights that an attempt builds its model with."""

from pathlib import Path

from deepspeed_trainer.checkpoint.initial_weights import (
    InitialWeights,
    import_weights,
    init_from_error,
    is_export,
    read_export,
    read_frozen,
)
from deepspeed_trainer.checkpoint.offline_export import export_checkpoint
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.folder import FolderStorage
from deepspeed_trainer.storage.locations import open_input
from deepspeed_trainer.training.run import Run
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def initial_weights(run: Run) -> InitialWeights:
    """Return those of `initFrom`, or on a resume what the run has kept. All ranks call this."""
    directory, workload = run.directory, run.workload
    group = workload.context.group
    if run.checkpoints.latest:
        saved = set(run.checkpoints.open_latest())
        group.run_on_first(directory.fetch_frozen)
        frozen = read_frozen(directory.local_frozen, workload)
        return InitialWeights(workload, imported=frozen, in_checkpoint=saved)
    if not (location := run.config.init_from):
        return InitialWeights(workload, imported={})

    def prepare() -> Path:
        folder = _as_export(run, location)
        if not directory.root.is_posix:
            transfer.set_origin(directory.local_frozen.local_path(), directory.frozen)
        import_weights(folder, workload, directory.local_frozen)
        return folder

    def store_frozen() -> None:
        transfer.clear(directory.frozen, run.fence.check)
        transfer.upload(directory.local_frozen.local_path(), directory.frozen)

    def check_visible() -> None:
        if not is_export(FolderStorage(folder)):
            problem = f"rank {run.comm.rank} finds no weights in {folder}"
            raise init_from_error(f"{problem}. Put them on a volume that all workers share")

    folder = group.run_on_first(prepare)
    run.comm.run_on_all(check_visible)
    if not directory.root.is_posix:
        run.comm.run_on_rank_zero(store_frozen)
    return InitialWeights(workload, imported=read_export(folder, workload))


def _as_export(run: Run, location: str) -> Path:
    """Return a local folder with the export at `location`, or with one of the checkpoint there."""
    source = open_input("spec.train.initFrom", location, run.env.storage_dir)
    context = run.workload.context
    if is_export(source):
        if isinstance(source, FolderStorage):
            return source.path
        files = {name: info for name, info in source.files().items() if "/" not in name}
        # One rank downloads it for its group, which may not share the storage.
        root = context.storage if context.shared_cache else run.directory.local_cache.local_path()
        folder = transfer.url_cache(source, files, root)
        transfer.download(source, folder, files)
        return folder
    converted = run.directory.local_cache.child("init")
    try:
        export_checkpoint(
            source,
            converted,
            storage_dir=run.env.storage_dir,
            precision="fp32",
            local_ranks=run.env.local_world_size,
            downloads=context.downloads,
        )
    except JobError as error:
        if error.failure.reason in (failures.STORAGE_UNAVAILABLE, failures.DOWNLOAD_FAILED):
            raise
        raise init_from_error(str(error)) from error
    return converted.local_path()
