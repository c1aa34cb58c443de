"""The command line of a fuzzer: it checks a range of seeds in worker processes, which may hang or abort.

A fuzzer is a module with `generate(seed)`, `check(case)`, `smaller_cases(case)` and `describe(case)`.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import time
import traceback
from pathlib import Path

FAULTS = ("wrong value", "wrong effects", "more memory", "error", "abort", "hang")
# Workers are restarted, because JAX's caches and their compiled code grow without bound.
_MAX_CASES_PER_PROCESS = 400


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`kind` begins with "agrees", is one of `FAULTS`, or says why the case is inconclusive."""

    kind: str
    detail: str = ""
    # The operations and passes that the case covered.
    coverage: tuple[str, ...] = ()
    # Costs far above the reference's. They depend on the machine and on XLA's fusion, so they are not faults.
    outliers: tuple[str, ...] = ()
    cpu_seconds: float = 0.0

    @property
    def is_fault(self):
        return self.kind in FAULTS


def summarize_error(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name} ({Path(frame.filename).name}:{frame.lineno}): {str(error)[:400]}"


def _run_worker_process(connection, fuzzer_name):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers share a GPU
    fuzzer = importlib.import_module(fuzzer_name)
    gc.set_threshold(200_000, 50, 100)  # JAX's caches make each collection slow
    while True:
        (case, context), started = connection.recv(), time.process_time()
        try:
            with context():
                verdict = fuzzer.check(case)
        except Exception as error:
            verdict = Verdict("error", summarize_error(error))
        connection.send(dataclasses.replace(verdict, cpu_seconds=time.process_time() - started))


class Worker:
    def __init__(self, fuzzer, timeout):
        self.fuzzer, self.timeout, self.process, self.case_count = fuzzer, timeout, None, 0

    def check(self, case, context=contextlib.nullcontext):
        if self.process is None or self.case_count == _MAX_CASES_PER_PROCESS:
            self._restart()
        self.case_count += 1
        try:
            self.connection.send((case, context))
            if self.connection.poll(self.timeout):
                return self.connection.recv()
            kind = "hang"
        except (EOFError, ConnectionError):
            kind = "abort"
        self.close()
        return Verdict(kind)

    def _restart(self):
        self.close()
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process, self.case_count = (
            context.Process(target=_run_worker_process, args=(child_connection, self.fuzzer.__name__), daemon=True),
            0,
        )
        self.process.start()
        child_connection.close()

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
        self.process = None


def shrink_case(case, smaller_cases, fails):
    """Return a case that still `fails`, and none of whose reductions does."""
    # After a reduction, continue from the same index, because earlier candidates would mostly pass again.
    index, pass_count = 0, 0
    while pass_count < len(candidates := list(smaller_cases(case))):
        index %= len(candidates)
        if fails(candidates[index]):
            case, pass_count = candidates[index], 0
        else:
            index, pass_count = index + 1, pass_count + 1
    return case


def _parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, help="the number of seeds (default: 100, or as many as --seconds allows)")
    parser.add_argument("--seconds", type=float, help="start no program after this many seconds")
    parser.add_argument("--workers", type=int, default=1, help="the number of worker processes")
    parser.add_argument("--timeout", type=float, default=300, help="the timeout of one program, in seconds")
    parser.add_argument("--record", type=Path, help="a file of verdicts, whose seeds are counted and not run again")
    parser.add_argument("--shrink", action="store_true", help="minimize and print each failing program")
    parser.add_argument("--verbose", action="store_true", help="print a line for every program")
    return parser.parse_args()


def _load_verdicts(path):
    rows = map(json.loads, path.read_text().splitlines()) if path and path.exists() else ()
    return {seed: Verdict(**fields) for seed, fields in rows}


def _print_summary(verdicts):
    seconds = sum(verdict.cpu_seconds for verdict in verdicts) / max(1, len(verdicts))
    print(f"{len(verdicts)} programs, of {seconds:.2f} CPU seconds each")
    for name, count in collections.Counter(verdict.kind for verdict in verdicts).most_common():
        print(f"{count:6} {name}")
    print(f"{sum(bool(verdict.outliers) for verdict in verdicts):6} with an outlier")
    coverage = collections.Counter(name for verdict in verdicts for name in verdict.coverage)
    print("Coverage:", ", ".join(f"{name} {count}" for name, count in sorted(coverage.items())))


def main(fuzzer):
    """Run `fuzzer` with the command-line arguments, and return the exit status."""
    args = _parse_arguments(fuzzer.__doc__)
    verdicts, deadline = _load_verdicts(args.record), time.monotonic() + (args.seconds or float("inf"))
    count = args.count if args.count is not None else 1 << 40 if args.seconds else 100
    seeds = itertools.filterfalse(set(verdicts).__contains__, range(args.start, args.start + count))

    def run_seed(worker, seed):
        verdict = verdicts[seed] = worker.check(case := fuzzer.generate(seed))
        if args.record:
            with args.record.open("a") as file:
                file.write(json.dumps([seed, dataclasses.asdict(verdict)]) + "\n")
        if verdict.is_fault or verdict.outliers or args.verbose:
            words = " ".join([verdict.detail, *verdict.outliers]).split()
            print(f"seed {seed}: {verdict.kind} ({verdict.cpu_seconds:.1f} s)", *words, flush=True)
        if verdict.is_fault and args.shrink:
            minimized = shrink_case(
                case, fuzzer.generate_reductions, lambda smaller: worker.check(smaller).kind == verdict.kind
            )
            print(fuzzer.describe(minimized), worker.check(minimized).detail, sep="\n", flush=True)

    def run_worker(_):
        with contextlib.closing(Worker(fuzzer, args.timeout)) as worker:
            for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
                run_seed(worker, seed)

    with concurrent.futures.ThreadPoolExecutor(args.workers) as threads:
        try:
            list(threads.map(run_worker, range(args.workers)))
        finally:
            deadline = 0  # so that an interrupt stops the other threads
    _print_summary(list(verdicts.values()))
    return int(any(verdict.is_fault for verdict in verdicts.values()))
