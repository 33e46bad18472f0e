"""`compile`: from a model file to something to call, through the build cache.

TVM, the importer and the passes are imported only for a build, which a cache hit avoids.
"""

import importlib
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.elf import is_elf
from ..runtime.files import PathLike
from ..runtime.host import cpu_identity
from ..runtime.library import Library, load_module, open_library, require_cpu, require_device
from ..runtime.locks import BUILD_LOCK
from ..runtime.model import CompiledModel
from ..runtime.threads import resolve_threads
from .cache import copy_entry, entry_for, load_or_build, store_entry, trim_cache

if TYPE_CHECKING:
    from tvm.runtime import Device

    from .build import BuiltLibrary

_FRONTENDS = "relay_sparse.frontends"
# Other targets may keep state outside the library, in the process that built it.
_CACHED_TARGETS = ("llvm", "cuda")


@dataclass(frozen=True)
class BuildOptions:
    """Everything but the model that decides what is built."""

    target: Any = "llvm"
    shape_dict: Mapping[Any, Any] | None = None
    dtype_dict: Mapping[Any, str] | None = None
    signature: str | None = None
    threads: int | None = None
    op_converter: Any = None
    carry: Mapping[str, str] | None = None


def compile(
    model: Any,
    target: Any = "llvm",
    *,
    device: "Device | None" = None,
    cache: bool = True,
    on_stage: Callable[[str], None] = lambda stage: None,
    **options: Any,
) -> CompiledModel:
    """Compile a TFLite model (a path, bytes or a `tflite.Model`), or open an exported library.

    The options are `threads`, `carry`, and `from_tflite`'s `shape_dict`, `dtype_dict`, `signature`
    and `op_converter`. Without `signature`, every signature is built.
    `on_stage` hears of each slow step as it starts.
    """
    chosen = BuildOptions(target, **options)
    if is_library(model):
        if chosen != BuildOptions(threads=chosen.threads, signature=chosen.signature):
            raise ValueError(
                f"{model} is already compiled, so only its threads and signature can be chosen"
            )
        library = load_module(model)
        if chosen.signature is not None:
            library.manifest = library.manifest.with_default(chosen.signature)
        return CompiledModel(library, device, chosen.threads)
    content = model_bytes(model)  # Read once, so that the key describes what is built.

    def build() -> tuple[Library, Any]:
        require_runnable(target, device)
        library = build_model(content, chosen, on_stage, every_signature=True)
        return library, library.runtime_module

    entry = _cache_entry(content, chosen) if cache else None
    library = load_or_build(entry, open_library, build, on_link=lambda: on_stage("Linking"))
    return CompiledModel(library, device)


def export(
    model: Any,
    path: PathLike,
    options: BuildOptions,
    *,
    cross_compiler: str | None = None,
    cache: bool = True,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> None:
    """Compile a TFLite model to a file, which need not be able to run on this machine."""
    from tvm.support import cc

    from ..backends.targets import architecture, resolve_target

    target = resolve_target(options.target)
    is_archive = Path(path).suffix == ".tar"
    linker = cross_compiler or cc.get_cc()
    if not is_archive:
        if linker is None or shutil.which(linker) is None:
            raise ValueError(f"linking needs a C compiler, and {linker or 'gcc'} was not found")
        built_for = architecture(target.host or target)
        if cross_compiler is None and built_for != architecture(resolve_target("llvm")):
            raise ValueError(
                f"linking for {built_for} needs a cross-compiler: name one, such as "
                f"{built_for}-linux-gnu-gcc, or write a .tar, which is linked where it is loaded"
            )
    _require_source(model)
    content = model_bytes(model)
    entry = _cache_entry(content, options) if cache and not (cross_compiler or is_archive) else None
    if entry and copy_entry(entry, path):
        return
    library = build_model(content, options, on_stage, every_signature=True)
    on_stage("Linking")
    if entry and store_entry(entry, library.runtime_module):
        is_copied = copy_entry(entry, path)
        trim_cache()
        if is_copied:
            return
    library.export_library(path, **({} if is_archive else {"cc": linker}))


def build_model(
    model: Any,
    options: BuildOptions,
    on_stage: Callable[[str], None] = lambda stage: None,
    *,
    every_signature: bool = False,
) -> "BuiltLibrary":
    """Import and build, with no cache. An `options.signature` is always built alone."""
    on_stage("Importing")
    _require_source(model)
    with BUILD_LOCK:  # The imports too: a fork in the middle of one would leave it locked.
        from ..frontends import OperatorConverter, import_signatures
        from ..frontends.reader import read_model
        from .build import build

        parsed = read_model(model)
        is_whole = every_signature and options.signature is None
        mod, params = import_signatures(
            parsed,
            parsed.signatures if is_whole else [parsed.signature(options.signature)],
            options.shape_dict,
            options.dtype_dict,
            options.op_converter or OperatorConverter,
            options.carry,
        )
    on_stage("Compiling")
    return build(mod, options.target, params=params, threads=options.threads)


def require_runnable(target: Any, device: "Device | None" = None) -> None:
    """Say that a GPU or a CPU feature is absent before the build, not after it."""
    with BUILD_LOCK:
        import tvm

        from ..backends.targets import architecture, cpu_features, resolve_target

    resolved = resolve_target(target)
    require_device(device or tvm.device_from_target(resolved))
    require_cpu(architecture(resolved.host or resolved), cpu_features(resolved))


def is_library(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and is_elf(model)


def _require_source(model: Any) -> None:
    if is_library(model):
        raise ValueError(f"{model} is already compiled; this needs the .tflite file")


def model_bytes(model: Any) -> bytes:
    if isinstance(model, str | os.PathLike):
        return Path(model).read_bytes()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if not hasattr(model, "_tab"):
        raise TypeError(f"expected a path, bytes or a tflite.Model, got {type(model).__name__}")
    return bytes(model._tab.Bytes)


def _cache_entry(content: bytes, options: BuildOptions) -> Path | None:
    """None for a build that depends on something that no key can describe."""
    frontends = _FRONTENDS in sys.modules and importlib.import_module(_FRONTENDS)
    target, passes = _target_key(options.target), _passes_key()
    runs_user_code = options.op_converter or (frontends and frontends.has_user_operators())
    if runs_user_code or target is None or passes is None:
        return None
    return entry_for(
        content,
        {
            "target": target,
            "shapes": _shapes_key(options.shape_dict or {}),
            "dtypes": {repr(key): str(dtype) for key, dtype in (options.dtype_dict or {}).items()},
            "signature": options.signature,
            "carry": list((options.carry or {}).items()),
            # The library records the first, and its kernels are planned for the second.
            "threads": [options.threads, resolve_threads(options.threads)],
            "passes": passes,
        },
    )


def _target_key(target: Any) -> list[Any] | None:
    """What a string for a CPU means depends only on the machine, so TVM need not read it."""
    if isinstance(target, str) and target.split()[:1] == ["llvm"]:
        return [target, cpu_identity()]
    from ..backends.targets import resolve_target

    resolved = resolve_target(target)
    return [str(resolved)] if resolved.kind.name in _CACHED_TARGETS else None


def _passes_key() -> list[Any] | None:
    """Empty for TVM's defaults, which hold if it has not been imported. None with instruments."""
    if "tvm" not in sys.modules:
        return []
    import tvm  # This waits for another thread's import to end.

    contexts = tvm.transform.PassContext
    current, default = (
        [context.opt_level, *map(str, (context.disabled_pass, context.config))]
        for context in (contexts.current(), contexts())
    )
    return None if contexts.current().instruments else [] if current == default else current


def _shapes_key(shapes: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """Symbols are numbered, because what matters is which dimensions share one."""
    symbols: dict[int, int] = {}

    def extent_key(extent: Any) -> Any:
        if "tvm" in sys.modules and isinstance(extent, sys.modules["tvm"].ir.Var):
            return {"symbol": symbols.setdefault(extent.__chandle__(), len(symbols))}
        return str(extent)

    return {repr(key): [extent_key(extent) for extent in shape] for key, shape in shapes.items()}
