"""A run's options as a TOML file, with a key for each option of `train`."""

import json
import tomllib
import warnings
from pathlib import Path
from typing import Any

from typer import BadParameter, Context

from treadle.serialization import atomic_write
from treadle.train import Callback, Trainer

FILE_NAME = "options.toml"
_HEADER = "# The options of this run, for: treadle chess train --config FILE\n"


def _parameters(context: Context) -> dict[str, Any]:
    """The command's options by their keys in a file: their names without the leading dashes."""
    return {x.opts[0].lstrip("-").lower(): x for x in context.command.params if x.name != "config"}


def read_config(context: Context, path: Path | None) -> Path | None:
    """Makes a file's values the defaults of the command's other options."""
    if path is None:
        return None
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    parameters, defaults = _parameters(context), {}
    for key, value in table.items():
        if (parameter := parameters.get(key.lower().replace("_", "-"))) is None:
            raise ValueError(f"{path}: there is no option {key!r}; keys are like batch-size")
        if parameter.name in defaults:
            raise ValueError(f"{path}: {key} is set twice")
        words = _words(value)
        is_list = parameter.multiple or parameter.nargs != 1
        defaults[parameter.name] = words if is_list else ",".join(words)
        try:
            parameter.process_value(context, defaults[parameter.name])
        except BadParameter as error:
            raise ValueError(f"{path}: {key}: {error.message}") from None
    context.default_map = defaults
    return path


def _words(value: object) -> list[str]:
    """A TOML value as the words that would be typed. Nested lists, such as ranks, are flattened."""
    return [word for x in value for word in _words(x)] if isinstance(value, list) else [str(value)]


class ConfigWriter(Callback):
    """Writes the options into the run's folder, once the first step has shown that they work."""

    changes_data = False

    def __init__(self, context: Context, values: dict[str, Any]) -> None:
        self._path, self._text = Path(values["out"], FILE_NAME), _HEADER
        for key, parameter in _parameters(context).items():
            if (value := values.get(parameter.name)) not in (None, (), []):
                # JSON's numbers, booleans, strings and lists are TOML's too.
                text = json.dumps(value, ensure_ascii=False, default=lambda x: str(x.absolute()))
                self._text += f"{key} = {text}\n"

    def on_step_end(self, trainer: Trainer) -> None:
        if len(trainer.history.losses) > 1 or trainer.rank != 0:
            return
        if self._path.exists() and not self._path.read_bytes().startswith(_HEADER.encode()):
            warnings.warn(f"{self._path} is not this run's, and is left as it is", stacklevel=1)
            return
        with atomic_write(self._path) as file:
            file.write(self._text.encode(errors="replace"))
