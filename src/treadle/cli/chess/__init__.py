"""`treadle chess`."""

import typer

from treadle.cli.chess import data, networks, training

app = typer.Typer(
    help="Train a chess engine's evaluation network, from data files to the bytes that it loads.",
    no_args_is_help=True,
)
for command in data.info, data.convert, data.shuffle, training.train, networks.export:
    app.command()(command)
app.command("eval")(networks.evaluate)
