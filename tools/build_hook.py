"""Adds the compiled modules to the wheel. Where they cannot be compiled, the wheel is plain Python."""

from __future__ import annotations

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompiledReaderHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = runpy.run_path(str(Path(self.root, "tools", "compile_reader.py")))
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        target = Path(self.root if is_editable else self._scratch.name)
        try:
            compiler["compile_reader"](target)
        except compiler["CompileError"] as error:
            self.app.display_warning(f"{error}\nchunkstore will run as plain Python.")
            return
        if not is_editable:
            for extension in compiler["EXTENSIONS"]:
                build_data["force_include"][str(target / extension)] = extension.as_posix()
            build_data["pure_python"] = False
            build_data["infer_tag"] = True

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
