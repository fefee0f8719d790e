"""A virtual environment for each peer, made by uv and kept outside the checkout."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock


def python_with(name: str, requirements: Sequence[str]) -> Path:
    """The interpreter of an environment that holds `requirements`, installed on first use.

    It is the same Python as the caller's, so that no peer is timed on a slower one.
    """
    recipe = "\n".join([sys.version, *sorted(requirements)])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shadowloop-peers"
    folder = cache / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    python, receipt = folder / "bin" / "python", folder / "installed"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not receipt.exists():
            print(f"Installing {' '.join(requirements)} in {folder}", file=sys.stderr)
            _uv(cache, "venv", "--clear", "--python", sys.executable, folder)
            _uv(cache, "pip", "install", "--compile-bytecode", "--python", python, *requirements)
            receipt.write_text(recipe)  # last, so that an install that was cut short is done again
    return python


def _uv(folder: Path, *arguments: str | Path) -> None:
    """Run in `folder`, where the checkout's own settings for uv do not apply."""
    if not shutil.which("uv"):
        raise RuntimeError("The peers are installed with uv, which is not on PATH: pip install uv")
    subprocess.run(["uv", "--quiet", *arguments], cwd=folder, check=True)
