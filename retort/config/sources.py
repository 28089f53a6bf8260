"""The source files of a user's code, which are hashed so that an edit invalidates cached results.

Retort's own code is not hashed. Its stages have revision numbers instead.
"""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retort_core.plugins import is_built_in


def source_files(code: Any) -> dict[str, Path]:
    """Return a class's or function's source file, and the user files that it imports, even indirectly.

    The result maps a label to each path. The source file's label is its name, such as "model.py". An imported
    file's label starts with the word "import", as in "import layers/attention.py".
    """
    if is_built_in(code.__module__) or not (file := inspect.getsourcefile(code)):
        return {}
    paths = [first := Path(file)]
    depth = code.__module__.count(".") + (first.stem == "__init__")
    root = first.parents[min(depth, len(first.parents) - 1)]
    # An installed package's imports are not followed, since they would lead into every other library.
    if first.is_file() and not root.name.endswith("-packages"):
        for path in paths:  # also visits the paths that the loop appends
            paths += [
                file_path for file_path in dict.fromkeys(_imported(path, root)) if file_path not in paths
            ]
    return {first.name: first} | {f"import {path.relative_to(root).as_posix()}": path for path in paths[1:]}


def _imported(path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            folder, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder, module = path.parents[node.level - 1] if node.level else root, node.module or ""
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        else:
            continue
        for name in names:
            stem = folder.joinpath(*name.split("."))
            if root in stem.parents and not (folder == root and is_built_in(name)):
                yield from filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))
