"""Run any pytest suite after `stagedflow.install()` and on plain JAX, and print the tests whose outcomes differ.

Other arguments are passed to pytest. The exit status is 1 if a test passes only on plain JAX.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Collection, Generator
from pathlib import Path
from typing import NamedTuple

import pytest

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--rerun-all", action="store_true", help="run every test on plain JAX, even if it passed")
parser.add_argument("--minutes", type=float, help="run a uniform sample of the tests within this time limit")
parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="the timeout of one test")
parser.add_argument("--output-directory", type=Path, help="store outcomes here, and skip the tests that have one")


class Outcome(NamedTuple):
    kind: str
    message: str = ""
    has_kernel: bool = False


_UNFINISHED = Outcome("crashed or hung")
_NORMAL_EXIT_CODES = pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED


class Journal:
    """Outcomes by test, in a file so that they persist after a crash. The last line for a test takes precedence."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def write(self, test: str, outcome: Outcome) -> None:
        with self.path.open("a") as file:
            print(json.dumps([test, *outcome]), file=file)

    def read(self) -> dict[str, Outcome]:
        return {test: Outcome(*rest) for test, *rest in map(json.loads, self.path.read_text().splitlines())}


class RunnerPlugin:
    """A pytest plugin that runs the tests that are not in `journal`, restricted to `selected_tests` if given."""

    def __init__(
        self, journal: Journal, timeout: float, deadline: float | None, selected_tests: Collection[str] | None
    ):
        self.journal, self.timeout, self.deadline, self.selected_tests = journal, timeout, deadline, selected_tests
        self.outcome, self.has_kernel = Outcome("passed"), False

    def pytest_sessionstart(self) -> None:
        self.stderr = os.dup(sys.__stderr__.fileno())  # pytest captures the original during a test

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.journal.write(report.nodeid, Outcome("not collected", report.longreprtext.splitlines()[-1]))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        finished = self.journal.read()
        collected_count = len(items)
        items[:] = [
            x
            for x in items
            if x.nodeid not in finished and (self.selected_tests is None or x.nodeid in self.selected_tests)
        ]
        print(f"{len(items)} of {collected_count} tests are left to run.")
        if self.deadline is not None:
            items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.outcome, self.has_kernel = Outcome("passed"), False
        self.journal.write(item.nodeid, _UNFINISHED)
        # A loop that hangs inside XLA cannot be interrupted, so the process has to end.
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=self.stderr)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        self.journal.write(item.nodeid, self.outcome._replace(has_kernel=self.has_kernel))
        if self.deadline is not None and time.time() > self.deadline:
            item.session.shouldfail = "The time limit of --minutes was reached."
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Record the first failure among the setup, the test, its subtests and the teardown."""
        if not report.passed and self.outcome.kind != "failed":
            crash = getattr(report.longrepr, "reprcrash", None)
            self.outcome = Outcome(report.outcome, crash.message if crash else report.longreprtext)


class InstalledRunnerPlugin(RunnerPlugin):
    def pytest_sessionstart(self) -> None:
        """Import late, so that a `conftest.py` can first set the environment variables that JAX reads."""
        import stagedflow
        from stagedflow._compiler.kernel import Kernel

        def bind(*args: object, bind=Kernel.bind, **kwargs: object) -> object:
            self.has_kernel = True
            return bind(*args, **kwargs)

        super().pytest_sessionstart()
        Kernel.bind = bind
        stagedflow.install()


def _run_pytest(runner: RunnerPlugin, pytest_args: list[str]) -> None:
    sys.path[0] = os.getcwd()  # as under `python -m pytest`
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # The workers of xdist would have no `install()`, and pytest's fault handler would cancel our timeout.
    fixed_args = ["-q", "--tb=no", "-rN", "--continue-on-collection-errors", "-pno:xdist", "-pno:faulthandler"]
    faulthandler.enable()
    sys.exit(pytest.main([*fixed_args, *pytest_args], plugins=[runner]))


def collect_outcomes(runner: RunnerPlugin, pytest_args: list[str]) -> dict[str, Outcome]:
    """Run the tests, and start a new process whenever a test terminates the current one."""
    while True:
        before = runner.journal.read()
        process = multiprocessing.get_context("spawn").Process(target=_run_pytest, args=(runner, pytest_args))
        process.start()
        process.join()
        after = runner.journal.read()
        if any(outcome == _UNFINISHED and test not in before for test, outcome in after.items()):
            continue
        if process.exitcode not in _NORMAL_EXIT_CODES:
            sys.exit(f"pytest ended with status {process.exitcode} outside any test.")
        return after


def main() -> int:
    options, pytest_args = parser.parse_known_args()
    deadline = None if options.minutes is None else time.time() + 60 * options.minutes
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.output_directory or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        installed = collect_outcomes(
            InstalledRunnerPlugin(Journal(output_directory / "installed"), options.timeout, deadline, None), pytest_args
        )
        if not installed:
            sys.exit("pytest found no tests.")
        tests_to_rerun = {test for test, outcome in installed.items() if options.rerun_all or outcome.kind != "passed"}
        runner = RunnerPlugin(Journal(output_directory / "plain"), options.timeout, None, tests_to_rerun)
        plain = (
            collect_outcomes(runner, pytest_args)
            if tests_to_rerun - runner.journal.read().keys()
            else runner.journal.read()
        )
    # A file that plain JAX collects has no journal entry.
    pairs = {test: (plain.get(test, Outcome("passed")), installed[test]) for test in sorted(tests_to_rerun)}
    changed = {test: (before, after) for test, (before, after) in pairs.items() if before.kind != after.kind}
    for test, (before, after) in changed.items():
        message = " ".join((after.message or before.message).split())
        print(f"{test}: {before.kind} -> {after.kind}\n    {message[:200]}".rstrip())
    passed = [outcome for outcome in installed.values() if outcome.kind == "passed"]
    print(
        f"{len(changed)} of {len(installed)} tests differ. With install(), {len(passed)} pass, "
        f"and {sum(outcome.has_kernel for outcome in passed)} of those compiled a kernel."
    )
    return int(any(before.kind == "passed" for before, _ in changed.values()))


if __name__ == "__main__":
    sys.exit(main())
