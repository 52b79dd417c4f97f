"""`stopwatch.py script.py [arguments]` runs a script, and times it from after its imports.

It runs under `python` or `python -m treadle`, and so imports neither library itself. Its last
line of output is the seconds and the processor seconds, as JSON.
"""

import ast
import json
import runpy
import sys
from pathlib import Path
from time import perf_counter, process_time


def import_ahead(script: Path) -> None:
    """Runs the script's top-level imports, so that they cost nothing when it runs them again."""
    statements = ast.parse(script.read_bytes(), script).body
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), script, "exec"), {})


if __name__ == "__main__":
    del sys.argv[0]
    script = Path(sys.argv[0])
    sys.path[0] = str(script.resolve().parent)
    import_ahead(script)
    started, used = perf_counter(), process_time()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise
    print("\n" + json.dumps([perf_counter() - started, process_time() - used]))
