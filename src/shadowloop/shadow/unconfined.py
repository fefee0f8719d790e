"""A candidate's process with nothing around it, for a user who has opted out of confinement."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shadowloop.shadow.confinement.confined import Attempt


@dataclass(frozen=True)
class Unconfined:
    process: asyncio.subprocess.Process

    async def take_attempts(self) -> list[Attempt]:
        """Nothing is blocked, so nothing is noticed."""
        return []

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()


async def start_unconfined(
    command: Sequence[str], environment: Mapping[str, str], cwd: Path, channel: int, output: int
) -> Unconfined:
    process = await asyncio.create_subprocess_exec(
        *command,
        env=environment,
        cwd=cwd,
        pass_fds=[channel],
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    return Unconfined(process)
