"""`python -m stagedflow script.py args` and `python -m stagedflow -m module args`: run it after `install()`."""

import argparse
import atexit
import runpy
import sys
from pathlib import Path

import stagedflow
from stagedflow._ir import sites
from stagedflow._passes import log
from stagedflow._programs import tracking
from stagedflow._programs.report import create_loop_reports
from stagedflow._programs.report_text import format_loops


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m stagedflow",
        usage="%(prog)s [--explain] [--disable-passes NAMES] (script | -m module) [arguments]",
        description="Runs the program after stagedflow.install().",
    )
    parser.add_argument("--explain", action="store_true", help="at exit, report on every loop that was compiled")
    parser.add_argument(
        "--disable-passes",
        metavar="NAMES",
        action="extend",
        default=[],
        type=lambda text: [name.strip() for name in text.split(",")],
        help=f"comma-separated passes to disable: {', '.join(log.PASS_NAMES)}",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    return parser


def _explain_at_exit() -> None:
    paragraphs: dict[str, None] = {}

    def add_paragraph(name: str, root: sites.Site) -> None:
        if loops := create_loop_reports(root):
            paragraphs[f"{name}:\n{format_loops(loops)}"] = None

    tracking.observe_globally(add_paragraph)
    atexit.register(lambda: print("\n\n".join(paragraphs) or "No loop or branch was compiled.", file=sys.stderr))


def main(arguments: list[str]) -> None:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if not options.command:
        parser.error("give a script, or -m and a module")
    name = options.command[0]
    if not options.is_module and not Path(name).exists():
        parser.error(f"there is no file {name!r}. To run a module, pass -m before its name.")
    try:
        log.disable_passes_globally(options.disable_passes)
    except ValueError as error:
        parser.error(str(error))
    if options.explain:
        _explain_at_exit()
    sys.argv = options.command
    stagedflow.install()
    if options.is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        # As with `python script`, `sys.path` starts with the script's directory instead of the working directory.
        sys.path[: not sys.flags.safe_path] = [] if sys.flags.safe_path else [str(Path(name).resolve().parent)]
        runpy.run_path(name, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
