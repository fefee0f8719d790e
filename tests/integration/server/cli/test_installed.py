import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.processes import sql

ROOT = Path(__file__).parents[4]


def test_the_demo_runs_from_the_wheel_with_no_development_packages(tmp_path, confinement):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    uv = os.environ.get("UV", "uv")
    run(uv, "build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    sources = (each for each in (ROOT / "src").rglob("*.*") if "__pycache__" not in each.parts)
    with zipfile.ZipFile(wheel) as packed:
        assert {each.relative_to(ROOT / "src").as_posix() for each in sources} <= {
            *packed.namelist()
        }
    run(
        uv,
        "export",
        "--frozen",
        "--no-dev",
        "--no-emit-project",
        "--no-hashes",
        "-o",
        tmp_path / "pins.txt",
        cwd=ROOT,
    )
    run(uv, "venv", "--python", sys.executable, "fresh")
    run(uv, "pip", "install", "--python", "fresh", "-c", "pins.txt", wheel)

    # Settings that would silence a user's own agent must not silence the demo's.
    printed = run(
        tmp_path / "fresh/bin/shadowloop",
        "demo",
        "--html",
        "demo.html",
        env=os.environ | {"OTEL_SDK_DISABLED": "true"},
    )

    assert "promote: scripted-mini" in printed
    assert "reject: scripted-nano" in printed
    assert "reject: short-prompt" in printed
    page = (tmp_path / "demo.html").read_text()
    assert "models and customers are scripted" in page
    assert "clearly above the noise floor" in page
    [steps] = sql(
        ".shadowloop",
        "SELECT sum(steps) FILTER (source = 'live') AS live, sum(steps) FILTER (mode = 'step' AND version <> 'scripted-nano') AS shadow FROM runs",
    )
    assert steps["shadow"] == 2 * steps["live"] > 0
    assert sql(
        ".shadowloop",
        "SELECT DISTINCT status, rule, success FROM runs JOIN findings USING (run_id) WHERE source = 'live' ORDER BY rule",
    ) == [
        {"status": "ok", "rule": "false_success", "success": False},
        {"status": "tripped", "rule": "repeated_call", "success": False},
    ]
