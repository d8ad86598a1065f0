"""`on_failure="restart"`: the envs of one group that failed in a call are made again and reset."""

import traceback
from collections import Counter
from typing import Any

import numpy as np

from obsbuf._errors import warn
from obsbuf._vector.pool import Pool
from obsbuf._vector.runner import FAILURE, Report, Resets

_MOST_FAILURES = 3  # of one env, with no good step between


class Restarts:
    """`attach` is the request that joins a new worker to the group's exchange."""

    def __init__(self, pool: Pool[Any], workers: list[Any], envs: range, attach: Any) -> None:
        self._pool, self._workers, self._envs, self._attach = pool, workers, envs, attach
        self._failures: Counter[int] = Counter()  # by row, since its last good step
        self._seeds: dict[int, np.random.SeedSequence] = {}  # from each row's last seeded reset
        # Rows that a reset of other envs cost their episodes. Only a step can tell a buffer that.
        self._cut: set[int] = set()

    def mend(
        self, slot: int, resets: Resets | None, reports: list[Report]
    ) -> tuple[list[Report], list[int]]:
        """After a reset, or a step if `resets` is None. Returns the reports and restarted rows."""
        failed, causes = self._failed(reports)
        rows = set(failed)
        if resets is None:
            rows |= self._cut
            for row in self._failures.keys() - {
                row for row, went_wrong in failed.items() if went_wrong
            }:
                del self._failures[row]
        else:
            self._note_seeds(resets)

        restarted, warnings = set(), []
        while rows:
            for blamed, error in causes:
                self._count(blamed, error)
            warnings += [error for _, error in causes]
            restarted |= rows
            again = self._restart(slot, {row: self._arguments(row, resets) for row in rows})
            reports = [report for report in reports if report[0] not in rows] + again
            reports.sort(key=lambda report: report[0])  # as `infos.merge` needs
            failed, causes = self._failed(again)
            rows = set(failed)

        self._cut = set() if resets is None else (self._cut | restarted) - resets.keys()
        for error in warnings:
            self._warn(sorted(restarted), error)
        return reports, sorted(restarted)

    def _failed(
        self, reports: list[Report]
    ) -> tuple[dict[int, bool], list[tuple[list[int], Exception]]]:
        """Rows to restart, each with whether its own call did not go well; and who is to blame."""
        pool, base = self._pool, self._envs.start
        causes = [([row], pool.codec.loads(data)) for row, kind, data in reports if kind == FAILURE]
        failed: dict[int, bool] = {}
        for handle, error, env in pool.losses(self._workers):
            failed |= {each - base: each >= env for each in handle.envs}  # they run in order
            causes.append(([each - base for each in handle.envs if env in (each, -1)], error))
        return failed | {row: True for blamed, _ in causes for row in blamed}, causes

    def _count(self, blamed: list[int], error: Exception) -> None:
        self._failures.update(blamed)
        if worst := [row for row in blamed if self._failures[row] >= _MOST_FAILURES]:
            self._failures.clear()
            error.add_note(
                f"Env {self._envs[worst[0]]} has failed {_MOST_FAILURES} times with no good step "
                "between, so it is not restarted again."
            )
            if any(error is loss for _, loss, _ in self._pool.losses(self._workers)):
                self._pool.stop(f"was closed by a failure ({str(error).rstrip('.')})")
            raise error

    def _restart(self, slot: int, resets: Resets) -> list[Report]:
        pool, base = self._pool, self._envs.start
        workers = [each for each in self._workers if any(e - base in resets for e in each.envs)]
        for handle, _, _ in pool.losses(workers):
            if all(env - base in resets for env in handle.envs):  # else it was lost just now
                pool.replace(handle, self._attach)
        pool.send("a restart", workers, pool.request("reset", slot, resets, False))
        return pool.receive("a restart", workers)

    def _note_seeds(self, resets: Resets) -> None:
        for row, arguments in resets.items():
            if arguments["seed"] is not None:
                self._seeds[row] = np.random.SeedSequence(arguments["seed"])

    def _arguments(self, row: int, resets: Resets | None) -> dict[str, Any]:
        """Those of the caller's reset. A seeded run repeats, but none of its episodes does."""
        arguments = (resets or {}).get(row, {})
        if arguments.get("seed") is not None or row not in self._seeds:
            return arguments
        return arguments | {"seed": int(self._seeds[row].spawn(1)[0].generate_state(1)[0] >> 1)}

    def _warn(self, rows: list[int], error: Exception) -> None:
        warn(
            f"obsbuf: envs {[self._envs[row] for row in rows]} were made again and reset. Their "
            'rows are no transitions: drop them, as in buffer.add(..., keep=~info["restarted"]). '
            f"The cause:\n{''.join(traceback.format_exception(error)).rstrip()}"
        )
