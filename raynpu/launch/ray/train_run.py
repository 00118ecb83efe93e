"""One `fit` of Ray Train, which starts the workers, and starts them again for as long as the driver wants that."""

import os
from functools import cached_property

import pyarrow
import ray
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs
from ray import train

from raynpu.errors import RunFailed
from raynpu.launch.rank_process import limit_exit_time
from raynpu.launch.ray import private
from raynpu.launch.ray.errors import reason_of
from raynpu.launch.ray.keeper import Request, keeper_named
from raynpu.launch.ray.worker import quiet_console_logs, run_worker
from raynpu.storage import Location

_RAYS_OWN_FILES = {
    ".validate_storage_marker": fs.FileType.File,
    "checkpoint_manager_snapshot.json": fs.FileType.NotFound,
}


def run_ray_train(request: Request) -> train.Result:
    """Runs `fit` in the coordinator, with callbacks that make Ray Train ask before it starts or ends workers."""
    os.environ.update(request.variables)
    run = Location.parse(request.run)
    controller_callback, trainer_class = private.ray_train_classes()

    class StartIfWanted(controller_callback):  # type: ignore[misc,valid-type]
        def on_controller_start_worker_group(self, **_: object) -> None:
            quiet_console_logs()
            # It has nothing to clean up.
            limit_exit_time(3)
            if not ray.get(keeper_named(coordinator).begin_round.remote(id)):
                raise RunFailed("raynpu has ended this run. The job's log says why.")

        def after_controller_state_update(self, previous_state: object, current_state: object) -> None:
            # Ray Train would retry a failed start forever, without telling any user callback.
            error = getattr(getattr(current_state, "training_failed_error", None), "controller_failure", None)
            if type(error).__name__ == "WorkerGroupStartupFailedError":
                reason = reason_of(error.__cause__ or error)  # type: ignore[union-attr]
                ray.get(keeper_named(coordinator).report_errors.remote(id, {0: reason}))

    class AwaitDriver(train.UserCallback):
        def after_exception(self, run_context: object, worker_exceptions: dict[int, Exception]) -> None:
            errors = {rank: reason_of(error) for rank, error in worker_exceptions.items()}
            ray.get(keeper_named(coordinator).report_errors.remote(id, errors))

    coordinator = request.coordinator
    id = request.id
    scaling = train.ScalingConfig(
        num_workers=request.workers,
        use_gpu="GPU" in request.resources,
        resources_per_worker=request.resources,
        label_selector=request.label_selector or None,
    )
    # The controller's first lines come before any callback, in the releases that have this setting.
    quiet = {"logging_config": train.LoggingConfig("ERROR")} if hasattr(train, "LoggingConfig") else {}
    options = train.RunConfig(
        name=run.name,
        storage_path=run.parent.path,
        storage_filesystem=fs.PyFileSystem(_ReadOnlyStorage(request.run)),
        # The driver counts failures, and ends the run.
        failure_config=train.FailureConfig(max_failures=-1),
        callbacks=[StartIfWanted(), AwaitDriver()],
        worker_runtime_env=request.runtime_env,
        **quiet,
    )
    config = {"coordinator": coordinator, "id": id}
    return trainer_class(run_worker, train_loop_config=config, scaling_config=scaling, run_config=options).fit()


class _ReadOnlyStorage(fs.FSSpecHandler):
    """A file system through which Ray Train reads the run folder, and whose writes are dropped.

    Ray Train takes only checkpoints within its own folder, so it is given the run folder. Its list of checkpoints would
    go stale with retention, and only the holder of the lease may write there.
    """

    def __init__(self, address: str) -> None:
        self._address = address

    @cached_property
    def fs(self) -> ArrowFSWrapper:
        return ArrowFSWrapper(Location.parse(self._address).filesystem)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._address,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ReadOnlyStorage) and other._address == self._address

    def get_type_name(self) -> str:
        return "raynpu"

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def open_output_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        return pyarrow.MockOutputStream()

    def get_file_info(self, paths: list[str]) -> list[pyarrow.fs.FileInfo]:
        if len(paths) == 1 and (name := os.path.basename(paths[0])) in _RAYS_OWN_FILES:
            return [fs.FileInfo(paths[0], _RAYS_OWN_FILES[name])]
        return list(super().get_file_info(paths))
