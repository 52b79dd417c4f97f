import re
from pathlib import Path

import numpy as np

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_runs_and_runs_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text("utf-8"), re.DOTALL))
    first, second = {}, {}
    for names in first, second:
        exec(program, names)
    assert first["score"]["accuracy"] > 0.93 and Path("run/curves.png").stat().st_size
    expected = first["model"].eval()(first["features"][:5]).detach().numpy()
    np.testing.assert_allclose(first["logits"], expected, rtol=1e-5)
    assert second["history"] == first["history"] and second["score"] == first["score"]
