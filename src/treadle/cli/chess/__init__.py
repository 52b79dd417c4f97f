"""`treadle chess`."""

import typer

from treadle.cli.chess import data, networks, training

app = typer.Typer(no_args_is_help=True)
for command in data.info, data.convert, data.shuffle, data.split, training.train, training.plot:
    app.command()(command)
app.command()(networks.export)
app.command("eval")(networks.evaluate)
app.command()(networks.score)
