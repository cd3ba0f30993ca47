import shutil
from importlib import metadata, util

import torch
import torch.distributed as dist

from shardcheck import Accelerator, Unavailable


class Xpu(Accelerator):
    """Intel GPUs: XCCL, or on a torch without it, Intel's extension and the oneCCL bindings."""

    device_type = "xpu"
    collectives = "xccl"
    visible_devices = "ZE_AFFINITY_MASK"
    lacks = {"reduce_premul_sum": "XCCL has it only with some torch and oneCCL releases"}
    hint = "it needs an Intel GPU, its driver, and an XPU build of torch"

    def load(self) -> None:
        if self.name == "xpu" and not dist.is_xccl_available() and _extension_version():
            self.collectives = "ccl"
        if self.collectives == "ccl":
            _require_matching_extension()
            self.imports = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")
            self.hint = "it needs the XPU builds of Intel's packages, and oneCCL's vars.sh sourced"
            self.lacks = {
                "reduce_avg": "the oneCCL bindings have no AVG",
                "reduce_premul_sum": "the oneCCL bindings have no PREMUL_SUM",
                "float8": "the oneCCL bindings have no float8",
            }
        super().load()

    def missing(self) -> dict[str, str]:
        missing = super().missing()
        if not self.module.get_device_properties(0).has_fp64:
            missing["float64"] = "this card has no float64"
        if util.find_spec("triton") is None:
            missing["codegen"] = "Inductor needs triton"
        elif not any(map(shutil.which, ("icpx", "g++", "clang++"))):
            missing["codegen"] = "triton needs a C++ compiler"
        return missing


def _extension_version() -> str | None:
    try:
        return metadata.version("intel_extension_for_pytorch")
    except metadata.PackageNotFoundError:
        return None


def _require_matching_extension() -> None:
    """Beside another minor version of torch, importing the extension ends the process."""
    extension = _extension_version()
    if extension and extension.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise Unavailable(
            f"intel-extension-for-pytorch {extension} does not work with torch {torch.__version__}"
        )
