"""Reporting the runs that a framework drives, and their calls that leave no message."""

import asyncio
import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from chatledger import (
    AsyncRepository,
    ChatLedgerError,
    ChatLedgerWarning,
    NotFoundError,
    Repository,
    Run,
    Usage,
)
from chatledger.formats.shared.wire import Json, to_json
from chatledger.integrations.kit.sessions import awaited

R = TypeVar("R")


def on_line(run: Run) -> Run:
    """A child run for `append(run=…)`, if it has taken the conversation over, as by a handoff."""
    return run.model_copy(update={"parent_id": 0})


class RunReport:
    """Reports one answer that a framework drives: its run, its children and their spending.

    `framework` leads the runs' keys. Once the answer has begun, a report that cannot be stored
    gives a warning and no error, so that it never costs the host a reply that is paid for.
    """

    root: Run

    def __init__(
        self, repository: Repository | AsyncRepository, session: int | str, framework: str
    ) -> None:
        self._repository, self._session, self._prefix = repository, session, f"{framework}/"
        self._open: dict[int, Run] = {}

    async def waiting(self) -> list[list[Run]]:
        """The runs of each answer that waits, with its root first. The latest answer leads."""
        return await awaited(self._waiting, self._repository)

    async def begin(self, key: str, name: str, resumed: Sequence[Run] = ()) -> None:
        """Start a run, and the session if need be; or go on with an answer that `waiting` gave."""
        await awaited(self._begin, self._repository, key, name, resumed)

    async def take_over(self, key: str, name: str, *, is_resumed: bool) -> None:
        """`begin`, where the next run ends each wait: it resumes the latest, or lets it lapse."""

        def take_over(repository: Repository) -> None:
            answers = self._waiting(repository)
            resumed = answers.pop(0) if answers and is_resumed else []
            for run in (run for answer in answers for run in answer):
                repository.record_run(run.session_id, run.key or "", status="stopped")
            self._begin(repository, key, name, resumed)

        await awaited(take_over, self._repository)

    async def child(self, parent: Run, name: str, call_id: str = "", key: str = "") -> Run:
        """The open child of this name, call and `key`, begun if need be; failing that, `parent`."""
        digest = hashlib.sha256(to_json([parent.run_id, name, call_id, key]).encode()).hexdigest()
        key = f"{self.root.key}/{digest[:16]}"
        if known := next((run for run in self._open.values() if run.key == key), None):
            return known
        place: Json = {"name": name, "parent_id": parent.run_id, "call_id": call_id}
        run = await self._kept(lambda view: view.record_run(self._session, key, **place))
        return self._open.setdefault(run.run_id, run) if run else parent

    @property
    def open(self) -> list[Run]:
        """The runs that have not ended, oldest first."""
        return list(self._open.values())

    def named(self, name: str) -> Run:
        """The latest open run of this name, or else the root."""
        return next((run for run in reversed(self._open.values()) if run.name == name), self.root)

    async def spend(self, run: Run, usage: Usage, model: str = "") -> None:
        """Count a call that leaves no message. Deleting the session meanwhile does not dodge it."""
        if usage.total_tokens or usage.cost:
            await self._kept(lambda view: view.record_usage(usage, model=model, run=run))

    async def end(
        self,
        run: Run,
        error: BaseException | str = "",
        waiting: Sequence[tuple[Run, str]] = (),
    ) -> None:
        """End a run and its open children. One with a call in `waiting` waits, as does its parent.

        A cancellation as `error` makes them `stopped`, and any other error `failed`.
        """
        ending = {run.run_id: run} if self._open.pop(run.run_id, None) else {}
        for run_id, other in sorted(self._open.items()):
            if other.parent_id in ending:
                ending[run_id] = self._open.pop(run_id)
        said = f"{type(error).__name__}: {error}" if isinstance(error, Exception) else error
        ended = "complete" if not said else "failed" if isinstance(said, str) else "stopped"

        def record(view: Repository) -> None:
            parents_of_waiting = set()
            for each in reversed(ending.values()):
                # The calls of a child that has ended are the outermost run's.
                calls = [
                    call for its, call in waiting if ending.get(its.run_id, run).key == each.key
                ]
                fields: Json = {"status": ended, "error": said if ended == "failed" else ""}
                if ended == "complete" and (calls or each.run_id in parents_of_waiting):
                    fields = {"status": "waiting", "waiting_for": calls}
                    parents_of_waiting.add(each.parent_id)
                view.record_run(self._session, each.key or "", **fields)

        await self._kept(record)

    def _waiting(self, repository: Repository) -> list[list[Run]]:
        try:
            found = repository.list_runs(self._session, status="waiting", limit=1000).items
        except NotFoundError:
            return []
        ours = {run.key: run for run in found if run.key and run.key.startswith(self._prefix)}
        return [
            [root, *(run for other, run in reversed(ours.items()) if other.startswith(f"{key}/"))]
            for key, root in ours.items()
            if not root.parent_id
        ]

    def _begin(self, repository: Repository, key: str, name: str, resumed: Sequence[Run]) -> None:
        keys = [run.key or "" for run in resumed] or [self._prefix + key]
        try:
            runs = [repository.record_run(self._session, each, name=name) for each in keys]
        except NotFoundError:
            if isinstance(self._session, int):
                raise
            repository.get_or_create_session(self._session)
            runs = [repository.record_run(self._session, keys[0], name=name)]
        self.root, self._open = runs[0], {run.run_id: run for run in runs}
        self._session = self.root.session_id

    async def _kept(self, write: Callable[[Repository], R]) -> R | None:
        """Write to the end, even for a caller that is being cancelled."""

        def attempt(repository: Repository) -> R | None:
            try:
                return write(repository)
            except NotFoundError:  # The session has been deleted, and its runs with it.
                return None
            except ChatLedgerError as error:
                problem = f"a run's report could not be stored ({type(error).__name__})"
                warnings.warn(problem, ChatLedgerWarning, stacklevel=1)
                return None

        return await asyncio.shield(awaited(attempt, self._repository))
