"""Study storage in a journal file or a database, with the lock and heartbeats that let processes share it."""

import os
import re
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import optuna
import psutil
import sqlalchemy
from filelock import FileLock
from optuna.storages import JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from sb3_paper_algos.errors import InputError

HEARTBEAT_INTERVAL_SECONDS = 20
HEARTBEAT_TIMEOUT_SECONDS = 120
CONNECT_TIMEOUT_SECONDS = 10
_ADVISORY_LOCK_ID = 0x5B3_9A9E


def redact_password(text: str) -> str:
    """Replace the password of each database URL in ``text`` with asterisks."""
    return re.sub(r"(?i)(password=)[^&\s]*", r"\1***", re.sub(r"(://[^:/@\s]*:)\S*@", r"\1***@", text))


class StudyStorage:
    """:param location: A database URL, or the path of a journal file."""

    def __init__(self, location: str) -> None:
        self.name = redact_password(location)
        self.backend: Any
        self._file_lock: Any = nullcontext()
        self._engine: Any = None
        if "://" in location:
            self._connect_database(location)
        elif Path(location).suffix in (".db", ".sqlite", ".sqlite3"):
            raise InputError(f"storage={location!r} would be a journal file; for SQLite, pass sqlite:///{location}")
        else:
            self._open_journal(Path(location))

    def _open_journal(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file_lock = FileLock(f"{path}.mutex")
        with self._file_lock:
            content = path.read_bytes() if path.exists() else b""
            if content and not content.startswith(b'{"op_code"'[: len(content)]):
                raise InputError(f"{path} is not an Optuna journal")
            if not content.endswith(b"\n") and content:  # a killed process truncated the last entry
                os.truncate(path, content.rfind(b"\n") + 1)
        # Optuna's default lock stays for 30 seconds after its process is killed. The OS releases a FileLock at once.
        self.backend = JournalStorage(JournalFileBackend(str(path), lock_obj=self._file_lock))

    def _connect_database(self, location: str) -> None:
        try:
            url = sqlalchemy.make_url(location)
            is_postgres = url.get_backend_name() == "postgresql"
            options = {
                "pool_pre_ping": True,
                "connect_args": {"connect_timeout": CONNECT_TIMEOUT_SECONDS} if is_postgres else {},
            }
            if is_postgres:
                self._engine = sqlalchemy.create_engine(
                    url, poolclass=sqlalchemy.NullPool, connect_args=options["connect_args"]
                )
            elif url.get_backend_name() == "sqlite":
                self._file_lock = FileLock(f"{url.database}.mutex")
            # The lock prevents two processes from both creating the tables.
            with self.lock_study(), warnings.catch_warnings(action="ignore"):
                self.backend = RDBStorage(
                    location,
                    options,
                    heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS,
                    grace_period=HEARTBEAT_TIMEOUT_SECONDS,
                )
        except (sqlalchemy.exc.SQLAlchemyError, ImportError, ValueError) as error:
            cause = redact_password(str(getattr(error, "orig", None) or error).splitlines()[0])
            hint = "; for PostgreSQL, install sb3-paper-algos[postgres]" if isinstance(error, ImportError) else ""
            raise InputError(f"cannot open the database {self.name}: {cause}{hint}") from None

    @contextmanager
    def lock_study(self) -> Iterator[None]:
        """Make counting the trials and adding one atomic. The lock is released if its process exits."""
        with self._file_lock, self._engine.begin() if self._engine else nullcontext() as connection:
            if connection is not None:
                connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_ADVISORY_LOCK_ID)))
            yield

    def claim_trial(self, trial: optuna.Trial) -> None:
        """Record this process as the owner of ``trial``."""
        self.record_heartbeat(trial)
        trial.set_user_attr("owner", [socket.gethostname(), os.getpid(), psutil.Process().create_time()])

    def record_heartbeat(self, trial: optuna.Trial) -> None:
        if isinstance(self.backend, RDBStorage):
            study_id = self.backend.get_study_id_from_name(trial.study.study_name)
            self.backend.record_heartbeat(self.backend.get_trial_id_from_study_id_trial_number(study_id, trial.number))

    def fail_orphaned_trials(self, study: optuna.Study) -> None:
        """Mark the running trials whose process has exited as failed. Call it inside ``lock_study``."""
        with warnings.catch_warnings(action="ignore"):
            optuna.storages.fail_stale_trials(study)
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if self._has_owner_exited(trial):
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _has_owner_exited(self, trial: FrozenTrial) -> bool:
        host, pid, create_time = trial.user_attrs.get("owner", (socket.gethostname(), None, None))
        if host != socket.gethostname():
            return not isinstance(self.backend, RDBStorage)  # only one host at a time can use a journal
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return (
                pid is None or abs(process.create_time() - create_time) > 2 or process.status() == psutil.STATUS_ZOMBIE
            )
        return True
