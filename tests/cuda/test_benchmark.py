"""The GPU benchmark's script and table. Nothing here is timed."""

import json

import numpy as np

from benchmarks import gpu, pinn, pinn_gpu
from benchmarks.cases import Run
from benchmarks.report import END, begin_marker


def test_the_script_trains_on_the_gpu_as_the_cpu_s_does(capsys, calls):
    residual, widths, _, activation = pinn.PROBLEMS["ks"]
    step, _ = pinn.build("fw-jit", residual, *pinn.start(widths, 33, "float32"), activation)
    expected = [step() for _ in range(5)]
    pinn_gpu.main("fw-jit", "ks", "33")
    np.testing.assert_allclose(json.loads(capsys.readouterr().out)["losses"], expected, rtol=1e-4)
    assert calls["replay"] >= 5


def test_the_table_has_a_ratio_to_the_fastest_jax_and_one_to_torch(tmp_path, monkeypatch):
    script = tmp_path / "script.py"
    script.write_text('import sys; print(\'{"ms": %s, "losses": [1]}\' % sys.argv[1])')
    times = {"fw-jit": 2, "torch": 30, "jax-rev": 9, "jax-fwd": 5}
    case = {name: Run((str(script), str(ms)), name != "fw-jit") for name, ms in times.items()}
    page = tmp_path / "gpu.md"
    page.write_text(f"Before.\n{begin_marker()}\nStale.\n{END}\n")
    monkeypatch.setattr(gpu, "gpu_name", lambda: "card")
    options = ["--rounds=1", f"--results={tmp_path / 'results.json'}", f"--page={page}"]
    assert gpu.main(options, {"toy": case}) == 0
    assert "| toy | 2 | 5 | 2.5x | 30 | 15x |" in page.read_text()
    assert "Stale" not in page.read_text()
