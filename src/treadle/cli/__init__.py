"""The `treadle` command."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, and turns what the user can put right into one line on stderr."""
    app = typer.Typer(
        help="treadle's tools. To run a PyTorch script on treadle, use: python -m treadle FILE",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # Its tables cut long names short, and break messages across lines.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    _add_chess(app)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="treadle")
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except (ValueError, FloatingPointError, ModuleNotFoundError) as error:
            _fail(str(error))
        except MemoryError as error:
            _fail(f"out of memory. {error}")


def _add_chess(app: typer.Typer) -> None:
    summary = "Train a chess engine's evaluation network."
    try:
        from treadle.cli import chess
    except ModuleNotFoundError as error:
        message, anything = str(error), {"ignore_unknown_options": True, "allow_extra_args": True}
        app.callback()(lambda: None)  # Or a lone command would stand in for `treadle` itself.
        add = app.command("chess", help=summary, context_settings=anything, add_help_option=False)
        add(lambda: _fail(message))
    else:
        app.add_typer(chess.app, name="chess", help=summary)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(1)
