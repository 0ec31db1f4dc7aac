"""The callback that writes checkpoints and resumes any SB3 script from them."""

import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch as th
from filelock import FileLock, Timeout
from stable_baselines3.common.callbacks import BaseCallback

from sb3_paper_algos.callbacks.learn_calls import CallHistory, LearnCall
from sb3_paper_algos.capabilities import get_capabilities, get_replay_buffer, set_start_step
from sb3_paper_algos.errors import DivergenceError, InputError, Interrupted, prefix_errors
from sb3_paper_algos.serialization import training_state
from sb3_paper_algos.serialization.checkpoint_store import CheckpointStore
from sb3_paper_algos.serialization.loaded_weights import check_loaded_weights
from sb3_paper_algos.serialization.rollback import remove_unused_directories
from sb3_paper_algos.settings import PositiveFloat, PositiveInt, checked

DEFAULT_INTERVAL_SECONDS = 300.0
LOCK_TIMEOUT_SECONDS = 60  # for the process of a failed job to exit and release its directory
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LOCK_NAME = ".lock"


class _LastUse(NamedTuple):
    """The state of a model and its checkpoint directory at the end of a ``learn`` call."""

    history: CallHistory
    store: CheckpointStore
    manifests: list[Path]
    progress: tuple[int, int]


# A script may give each of its `learn` calls a new Checkpointer for the same directory.
_LAST_USES: WeakKeyDictionary[Any, dict[Path, _LastUse]] = WeakKeyDictionary()


@contextmanager
def lock_directory(directory: Path, timeout_seconds: float = 0) -> Iterator[None]:
    """Lock ``directory`` for this process. The operating system releases the lock when the process exits.

    A lock file or an empty directory that was created only for the lock is removed afterward.

    :raises InputError: If another process still holds the lock after ``timeout_seconds``.
    """
    lock_path = directory / LOCK_NAME
    with remove_unused_directories(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock_existed = lock_path.exists()
        try:
            lock = FileLock(lock_path).acquire(timeout=timeout_seconds)
        except Timeout:
            raise InputError(f"{directory} is in use by another process") from None
        with lock:
            try:
                yield
            finally:
                if not lock_existed:
                    with suppress(OSError):  # FileLock retries if the file that it has locked was unlinked
                        lock_path.unlink()


# For each active `_handle_stop_signals` context, in order of entry: the handlers that it has replaced.
_REPLACED_HANDLERS: dict[object, dict[signal.Signals, Any]] = {}


@contextmanager
def _handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install ``handler`` for ``STOP_SIGNALS``. Contexts may exit in any order; SB3 ends callbacks in start order."""
    key = object()
    _REPLACED_HANDLERS[key] = {signal_number: signal.signal(signal_number, handler) for signal_number in STOP_SIGNALS}
    try:
        yield
    finally:
        keys = list(_REPLACED_HANDLERS)
        later_keys, replaced = keys[keys.index(key) + 1 :], _REPLACED_HANDLERS.pop(key)
        if later_keys:  # the next context has replaced `handler`, and must not reinstall it
            _REPLACED_HANDLERS[later_keys[0]] = replaced
        else:
            for signal_number, previous_handler in replaced.items():
                signal.signal(signal_number, previous_handler)


def wait_for_unlock(directory: Path) -> None:
    """Wait until the process of a failed job has released the lock on ``directory``."""
    with lock_directory(directory, LOCK_TIMEOUT_SECONDS):
        return


class Checkpointer(BaseCallback):
    """Write checkpoints to ``folder``, and resume from the newest one there when ``learn`` starts.

    To resume an interrupted script, run it again; its completed ``learn`` calls return immediately. A checkpoint is
    also written when ``learn`` ends, and on SIGTERM or Ctrl-C. The checkpoint times do not affect training results.
    With SB3's own algorithms, use the callback as a context manager, so that the directory lock and the signal
    handlers are released if training raises.

    :param folder: The checkpoint directory, created if missing. It keeps the two newest checkpoints.
    :param every_steps: Env steps between checkpoints, summed over the envs. If given, ``every_seconds`` is ignored.
    :param every_seconds: Wall time between checkpoints, in seconds. None disables timed checkpoints.
    :param trust: Allow unpickling, which runs code from the checkpoint. It is needed only if a user's ``get_state``
        returned arbitrary objects, the env holds a modified object of a native type, or a function was assigned to
        a setting during the run.
    :param resume_hint: The sentence that tells the user how to resume, shown after a signal or a failed write.
    :raises InputError: From ``learn``, before training, if the checkpoint belongs to another run, is unreadable or
        needs ``trust``, or if another process has locked ``folder``.
    :raises Interrupted: From ``learn``, after the checkpoint that follows SIGTERM or Ctrl-C.
    """

    @checked
    def __init__(
        self,
        folder: str,
        every_steps: PositiveInt | None = None,
        every_seconds: PositiveFloat | None = DEFAULT_INTERVAL_SECONDS,
        trust: bool = False,
        resume_hint: str = "Run the same script again to resume.",
    ) -> None:
        super().__init__()
        self.store = CheckpointStore(Path(folder))
        self.every_steps, self.every_seconds = every_steps, None if every_steps else every_seconds
        self.trust, self.resume_hint = trust, resume_hint
        self._lock_scope = ExitStack()
        self._attached_model: Any = None
        self._history = CallHistory()
        self._is_skipping = self._has_warned = False
        self._callback_state: dict[str, Any] | None = None
        self._loaded_state: dict[str, Any] | None = None
        self._signal: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._lock_scope.close()

    def load(self, model: Any = None) -> int | None:
        """Read the newest checkpoint before ``learn``, which restores it. No file is modified.

        :param model: If given, the model to validate the checkpoint against.
        :return: The checkpoint's ``num_timesteps``, or None if the directory has no checkpoint.
        :raises InputError: If no checkpoint is readable, or the newest does not match ``model``.
        """
        self._loaded_state = self.store.read_latest(self.trust)
        if self._loaded_state is not None and model is not None:
            with prefix_errors(self.store.directory):
                training_state.validate_run(model, self._loaded_state)
        return self._loaded_state and self._loaded_state["step"]  # type: ignore[return-value]

    def _init_callback(self) -> None:
        training_state.record_call_start(self.model)

    def _on_training_start(self) -> None:
        self._lock_scope.close()
        capabilities = get_capabilities(self.model)
        capabilities.enter_learn_scope(self)
        self._signal = None
        training_state.track_run(self.locals["callback"], self)
        with ExitStack() as scope:
            scope.enter_context(lock_directory(self.store.directory))
            capabilities.set_checkpoint_directory(self.store.directory.resolve())
            scope.callback(capabilities.set_checkpoint_directory, None)
            self._start_call(LearnCall(self.model.num_timesteps, self.locals["total_timesteps"]))
            if threading.current_thread() is threading.main_thread():
                scope.enter_context(_handle_stop_signals(self._on_signal))
            self._lock_scope = scope.pop_all()
        self._saved_progress = self._get_progress() if self._callback_state is not None else None
        self._schedule_next_checkpoint()

    def _start_call(self, call: LearnCall) -> None:
        """Restore the checkpoint if ``call`` wrote it, and skip ``call`` if a later one did."""
        state, self._loaded_state = self._loaded_state, None
        if is_first_call := not self._attach_to_history():
            state = state or self.store.read_latest(self.trust)
        with prefix_errors(self.store.directory):
            if is_first_call:
                self._history = CallHistory()
                if state is not None:
                    training_state.validate_first_call(self.model, state)
                    self._history = CallHistory.from_checkpoint(state, call, self.model._n_updates)
                    is_finished = len(self._history.calls) == 1 and state["step"] >= call.total_steps
                    check_loaded_weights(self.model, state["identity"], is_finished)
            action = self._history.start_call(call)
        self._is_skipping, self._attached_model = action == "skip", self.model
        if action == "restore":
            self._restore_checkpoint(state if is_first_call else None)
        elif self._is_skipping:
            if is_first_call and state is not None:
                self._restore_for_skipped_calls(state)
            self._callback_state = None
            set_start_step(self.model, call.total_steps)  # terminates SB3's training loop

    def _restore_for_skipped_calls(self, state: dict[str, Any]) -> None:
        """Restore the weights early, so that code between the skipped calls does not use an untrained model."""
        has_weights = training_state.restore_for_skipped_calls(self.model, state, self.trust)
        visible_model = (
            f"the model of step {self._history.checkpoint_step:,}"
            if has_weights
            else "untrained weights, because the checkpoint's policy has other layers"
        )
        warnings.warn(
            f"The checkpoint was written in `learn` call {len(self._history.calls)}, so the earlier calls return at "
            f"once. Code between them sees {visible_model}.",
            stacklevel=2,
        )

    def _attach_to_history(self) -> bool:
        """Return whether the model continues from its own last use of the directory, and adopt that call history."""
        if self._attached_model is self.model:
            return True
        last_use = _LAST_USES.get(self.model, {}).get(self.store.directory.resolve())
        if last_use is None or last_use.manifests != self.store.list_manifests():
            return False
        step, update_count = last_use.progress
        if self._get_progress() not in ((step, update_count), (0, update_count)):  # `learn` may have reset the step
            return False
        self._history, self.store = last_use.history, last_use.store
        return True

    def _restore_checkpoint(self, state: dict[str, Any] | None) -> None:
        """If ``state`` is None, read it again: the model owns the arrays of an earlier read, and may modify them."""
        if state is None:
            if (replay := get_replay_buffer(self.model)) is not None:
                replay.reset()  # frees its frames before the stored ones are read
            if (state := self.store.read_latest(self.trust)) is None:
                raise InputError(f"the checkpoint in {self.store.directory} was deleted while the script was resuming")
        with prefix_errors(self.store.directory):
            training_state.restore_run(self.model, state, self.trust)
        self._callback_state = state["callbacks"]

    def _on_signal(self, signal_number: int, _frame: Any) -> None:
        if self._signal == signal_number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
        self._signal = signal_number

    def _get_progress(self) -> tuple[int, int]:
        return self.model.num_timesteps, self.model._n_updates

    def _schedule_next_checkpoint(self) -> None:
        interval = self.every_steps
        self._next_checkpoint_step = (self.model.num_timesteps // interval + 1) * interval if interval else float("inf")
        self._next_checkpoint_time = time.monotonic() + self.every_seconds if self.every_seconds else float("inf")

    def _restore_callbacks(self) -> None:
        """Callbacks are restored after the model, because they reset their counters when training starts."""
        if self._callback_state is not None:
            with prefix_errors(self.store.directory):
                training_state.restore_callbacks(self, self._callback_state, self.trust)
            self._callback_state = None

    def _on_rollout_start(self) -> None:
        self._restore_callbacks()
        if (
            self._signal
            or self.model.num_timesteps >= self._next_checkpoint_step
            or time.monotonic() >= self._next_checkpoint_time
        ):
            self.save()
        self._stop_if_signaled()

    def _stop_if_signaled(self) -> None:
        if self._signal:
            self._lock_scope.close()
            name, step = signal.Signals(self._signal).name, self.model.num_timesteps
            print(f"\nStopped by {name} at step {step:,}, with a checkpoint. {self.resume_hint}", file=sys.stderr)
            raise Interrupted(128 + self._signal)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        with self._lock_scope:
            self._restore_callbacks()
            call = self._history.current_call
            if self._is_skipping:
                set_start_step(self.model, call.end_step)  # type: ignore[arg-type]
            else:
                call.end_step = self.model.num_timesteps
                if self._saved_progress != self._get_progress():
                    self.save()
            training_state.record_call_end(self.model)
            last_use = _LastUse(self._history, self.store, self.store.list_manifests(), self._get_progress())
            _LAST_USES.setdefault(self.model, {})[self.store.directory.resolve()] = last_use
        self._stop_if_signaled()

    def save(self) -> None:
        """Write a checkpoint immediately. Call it during ``learn``; a resume is exact only between two rollouts.

        :raises DivergenceError: If a weight is NaN or infinite. The earlier checkpoints are kept.
        :raises OSError: If the write fails. The earlier checkpoints are kept.
        """
        if not all(th.isfinite(tensor).all() for tensor in self.model.policy.parameters()):
            name, step = type(self.model).__name__, self.model.num_timesteps
            raise DivergenceError(f"{name} diverged at step {step}: its weights are NaN or infinite")
        try:
            get_capabilities(self.model).checkpoint_workers()
            state = training_state.capture_run(self.model) | {
                "callbacks": training_state.capture_callbacks(self),
                "checkpointer": self._history.get_state(self.model._n_updates),
            }
            self.store.write_checkpoint(state)
        except OSError as error:
            message = f"cannot write a checkpoint in {self.store.directory}: {error.strerror}; earlier ones are intact"
            raise OSError(error.errno, f"{message}. {self.resume_hint}") from error
        self._saved_progress = self._get_progress()
        self._schedule_next_checkpoint()
        self._warn_about_uncaptured_state(state)

    def _warn_about_uncaptured_state(self, state: dict[str, Any]) -> None:
        env_names, replay_names = state["env"]["missed"], state["replay_missed"]
        if (env_names or replay_names) and not self._has_warned:
            self._has_warned = True
            descriptions = [f"{', '.join(env_names)}, so it will start a new episode"] if env_names else []
            descriptions += [f"the replay's {', '.join(replay_names)}, which will be reset"] if replay_names else []
            warnings.warn(
                f"A resume will not be exact: checkpoints cannot hold {'; or '.join(descriptions)}.", stacklevel=2
            )
