"""The entry point: commands, signals and exit codes."""

import atexit
import gc
import io
import math
import signal
import sys
import time
import traceback
from types import FrameType
from typing import Annotated

import typer

from harness.cli.commands import COMMANDS
from harness.cli.flags import add_flags, flag_of
from harness.cli.help import with_brief_help
from harness.cli.measure import typer_function
from harness.cli.printing import print_error
from harness.cli.tools import MAIN_PREVIEW_SETTINGS, PREVIEW_SETTINGS, profiles, report, serve, trend, worker
from harness.errors import InputError, StorageError, TargetError
from harness.store.outcome import Interrupted

REPEAT_S = 1

app = typer.Typer(
    help="Load-test batching inference servers, and see why the tail is slow. Start with: bench compare",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in COMMANDS:
    app.command(command.name, cls=with_brief_help(command.main), help=command.help)(typer_function(command))
for function in (serve, report, trend):
    app.command()(function)
app.command(cls=with_brief_help(MAIN_PREVIEW_SETTINGS))(add_flags(profiles, map(flag_of, PREVIEW_SETTINGS)))
app.command()(worker)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"batchlens {version('batchlens')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    _raise_on_signals()
    atexit.register(gc.freeze)  # A last collection would only delay the exit.
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        app.rich_markup_mode = None  # Importing rich would double the time that this short help text takes.
    try:
        return int(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except typer.TyperException as error:
        return _fail([f"{error.format_message()} (see --help)"], 2)
    except InputError as error:
        return _fail([str(error).strip()], 2)
    except PermissionError as error:
        return _fail([f"{error.filename or 'a file'}: {error.strerror}"], 2)
    except (TargetError, StorageError) as error:
        return _fail(str(error).splitlines(), 4)
    except Interrupted as interruption:
        return interruption.exit_code
    except Exception:
        traceback.print_exc()
        return _fail(["this is a bug in batchlens: please report it, with the traceback above"], 5)


def _raise_on_signals() -> None:
    """Turn SIGINT and SIGTERM into `Interrupted`. A quick repeat is ignored, since `timeout` sends each twice."""
    latest_s = -math.inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal latest_s
        if time.monotonic() > latest_s + REPEAT_S:
            latest_s = time.monotonic()
            raise Interrupted(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _fail(lines: list[str], exit_code: int) -> int:
    print_error(lines)
    return exit_code
