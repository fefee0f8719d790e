"""Chooses the files of `shadowloop-sdk`: all of the package except `server/`.

Hatch's own settings cannot leave out a part of a folder that lies outside the project.
"""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AgentSideFiles(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        if not (root / "src").is_dir():  # A source distribution has its own copy.
            root = root.parent
        is_wheel = self.target_name == "wheel"
        for file in sorted((root / "src/shadowloop").rglob("*")):
            name = file.relative_to(root / "src")
            if file.is_file() and name.parts[1] != "server" and "__pycache__" not in name.parts:
                target = name if is_wheel else "src" / name
                build_data["force_include"][str(file)] = target.as_posix()
        if is_wheel:
            build_data["extra_metadata"][str(root / "LICENSE")] = "LICENSE"
        else:
            build_data["force_include"][str(root / "LICENSE")] = "LICENSE"
