"""The first code to run on a host: makes the sources that follow on stdin importable, in memory."""

from __future__ import annotations

import gc
import marshal
import sys
import zlib
from importlib.machinery import ModuleSpec
from types import ModuleType


class MemoryImporter:
    def __init__(self, sources: dict[str, str], compiled: dict[str, bytes]) -> None:
        self.sources, self.compiled = sources, compiled

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for file, is_package in ((f"{stem}.py", False), (f"{stem}/__init__.py", True)):
            if file in self.sources:
                return ModuleSpec(name, self, origin=file, is_package=is_package)  # type: ignore[arg-type]
        return None

    def get_source(self, name: str) -> str:
        return self.sources[name.replace(".", "/") + ".py"]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        file = module.__spec__.origin
        code = (
            marshal.loads(self.compiled[file]) if file in self.compiled else compile(self.sources[file], file, "exec")
        )
        exec(code, module.__dict__)


if __name__ == "__main__":
    # Most of an agent's short life goes on imports, which leave no garbage.
    gc.set_threshold(100_000)
    size = int(sys.stdin.buffer.readline())
    sources, made_by, compiled = marshal.loads(zlib.decompress(sys.stdin.buffer.read(size)))
    sys.meta_path.insert(0, MemoryImporter(sources, compiled if made_by == sys.implementation.cache_tag else {}))

    from raybootstrap.onhost.rpc.server import serve

    serve(sources)
