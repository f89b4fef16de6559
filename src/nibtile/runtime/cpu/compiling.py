"""From LLVM IR to code in this process, by way of a cache on disk."""

import contextlib
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from nibtile.runtime.cpu.instruction_sets import InstructionSet

ENTRY = "kernel"  # the function that a module exports
_DIGEST_BYTES = 32

_engines: list[Any] = []  # they own the code
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
binding.initialize_all_targets()
binding.initialize_all_asmprinters()


def load(ir: str, isa: InstructionSet) -> int:
    """The address of the module's function."""
    with _lock:
        triple = binding.get_process_triple()
        if (code := recall(ir, isa)) is None:
            remember(ir, isa, code := object_code(ir, isa, triple))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(isa, triple))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(ENTRY)


def object_code(ir: str, isa: InstructionSet, triple: str) -> bytes:
    target = _target(isa, triple)
    return target.emit_object(optimized(ir, target))


def optimized(ir: str, target: Any) -> Any:
    module = binding.parse_assembly(ir)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # kernels do these themselves
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _target(isa: InstructionSet, triple: str) -> Any:
    features = ",".join(f"+{each}" for each in isa.features)
    relocation = "static" if isa.machine == "x86_64" else "default"
    return binding.Target.from_triple(triple).create_target_machine(isa.llvm_cpu, features, reloc=relocation, jit=True)


def _path_of(text: str, isa: InstructionSet) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    facts = llvmlite.__version__, binding.get_process_triple(), isa.llvm_cpu, isa.features, text
    folder = Path(os.environ.get("NIBTILE_CACHE_DIR") or Path(base, "nibtile"))
    return folder / hashlib.sha256(repr(facts).encode()).hexdigest()


def recall(text: str, isa: InstructionSet) -> bytes | None:
    """What was stored for this text, unless it is missing or damaged."""
    try:
        stored = _path_of(text, isa).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def remember(text: str, isa: InstructionSet, content: bytes) -> None:
    """Where the folder cannot be written, each process compiles for itself."""
    path = _path_of(text, isa)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, path)
