"""vLLM's own code builds each folder's model and loads its weights, on a CPU that passes for an H100. Nothing runs.

    python tests/support/in_vllm.py FOLDER...

For each it prints a line of JSON: the error, or the parameters that stay unfilled and those whose scales differ.
"""

import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import tempfile
import traceback
from unittest import mock

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # with which vLLM imports Triton without a GPU

import torch

# vLLM makes these for every scheme, and uses them only where the config asks for quantised inputs or caches.
_OPTIONAL, _FOR_INPUTS = r"[qkv]_(scale|zero_point)$|prob_scale", "|input_global_scale"
_EXTENSIONS = "_C", "_C_stable_libtorch", "_moe_C", "vllm_flash_attn", "vllm_flash_attn.flash_attn_interface"


class _GpuPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """They can be imported, but a search for them finds nothing."""

    def find_spec(self, name, path, target=None):
        is_search = sys._getframe(2).f_code.co_name == "find_spec"
        if (
            name.partition(".")[0] in ("cutlass", "flashinfer", "quack", "tilelang", "cuda", "deep_gemm", "torchvision")
            and not is_search
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class _Ops(type(torch.ops.aten)):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock()


def pretend(interprets=False):
    os.environ["TRITON_INTERPRET"] = str(int(interprets))
    sys.modules |= {f"vllm.{name}": mock.MagicMock() for name in _EXTENSIONS}
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class H100(Platform):
        _enum, device_name, device_type, dispatch_key, dist_backend = PlatformEnum.CUDA, "cuda", "cpu", "CPU", "gloo"
        get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
        get_device_name = staticmethod(lambda device_id=0: "H100")
        get_device_total_memory = staticmethod(lambda device_id=0: 80 << 30)
        num_compute_units = staticmethod(lambda device_id=0: 132)
        is_pin_memory_available = is_arch_support_pdl = staticmethod(lambda: False)
        import_kernels = staticmethod(lambda: None)

        @staticmethod
        def get_attn_backend_cls(selected_backend, attn_selector_config, **others):
            name = (
                "mla.triton_mla.TritonMLABackend"
                if attn_selector_config.use_mla
                else "triton_attn.TritonAttentionBackend"
            )
            name = "mla.flashmla_sparse.FlashMLASparseBackend" if attn_selector_config.use_sparse else name
            return f"vllm.v1.attention.backends.{name}"

    vllm.platforms._current_platform = H100()
    import tvm_ffi  # noqa: F401, since it must find no package named cuda
    import vllm._cpu_ops
    import vllm._custom_ops

    sys.meta_path.append(_GpuPackages())
    torch.ops._C, torch.ops._moe_C = _Ops("_C"), _Ops("_moe_C")
    torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *args, **options: None})
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"
    torch.accelerator.empty_cache = lambda: None
    from vllm.utils import import_utils

    import_utils.has_deep_gemm = lambda: True
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.mla.prefill import selector
    from vllm.v1.worker.workspace import init_workspace_manager

    registry._run_in_subprocess = lambda function: function()
    selector._auto_select_mla_prefill_backend = lambda *args, **options: mock.MagicMock()
    init_workspace_manager(torch.device("cpu"))


def load(folder, room):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    config = EngineArgs(model=folder, max_model_len=32, dtype="bfloat16", **options).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{room}/store", 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1, backend="gloo")
        model = initialize_model(vllm_config=config)
        for each in model.parameters():
            each.data.untyped_storage().fill_(255)  # NaN, in every float type
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    groups = config.model_config.hf_config.quantization_config.get("config_groups", {}).values()
    has_input_scales = any((each["input_activations"] or {}).get("dynamic") == "local" for each in groups)
    optional = _OPTIONAL if has_input_scales else _OPTIONAL + _FOR_INPUTS
    used = {
        name: each.data for name, each in model.named_parameters() if each.numel() and not re.search(optional, name)
    }
    unfilled = [name for name, each in used.items() if (each.reshape(-1).view(torch.uint8) == 255).all()]
    fused = {name: each for name, each in used.items() if re.search(r"(\.|w13_)(weight|input)_global_scale$", name)}
    return {"unfilled": unfilled, "unequal": [name for name, each in fused.items() if (each != each[..., :1]).any()]}


if __name__ == "__main__":
    pretend()
    with tempfile.TemporaryDirectory() as room:
        for folder in sys.argv[1:]:
            try:
                result = load(folder, room)
            except Exception:
                result = {"error": traceback.format_exc(-1)}
            print(f"\n{json.dumps({'folder': folder} | result)}", flush=True)
