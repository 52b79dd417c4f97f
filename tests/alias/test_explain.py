"""`python -m treadle --explain` reports a script's flushes."""

import subprocess
import sys

SCRIPT = """
import sys, torch
torch.nn.Linear(2, 2)(torch.ones(2)).sum().item()
print(sys.argv[1:])
sys.exit(3)
"""


def test_the_report_goes_to_standard_error_however_the_script_ends(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "treadle", "--explain", str(script), "--explain"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "['--explain']\n")
    assert "script.py:3: item()" in done.stderr
