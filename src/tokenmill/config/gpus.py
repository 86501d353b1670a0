"""Finds the GPUs that can be used, or says why none can. It asks the driver, as importing PyTorch takes seconds."""

import ctypes
import os
import re
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from uuid import UUID

from tokenmill.errors import SettingsError

INTERPRETER_BYTES = 8 << 30
_OLDEST_GENERATION = 8  # This is Ampere, the first generation with BF16 and asynchronous copies.
_MAJOR_CAPABILITY = 75  # CUDA calls this CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR.
_NO_DEVICE = 100  # CUDA calls this CUDA_ERROR_NO_DEVICE.
_INSTALL = 'Install the `cuda` extra (pip install ".[cuda]"), or use --devices cpu.'


@dataclass(frozen=True)
class Gpu:
    index: int  # This is CUDA's number for the card, counted within CUDA_VISIBLE_DEVICES.
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    is_interpreted: bool = False  # Triton's interpreter is no card at all, and far too slow to choose unasked.


def find_gpus() -> list[Gpu]:
    """Returns at least one GPU, or raises a SettingsError with the cause and the remedy."""
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise SettingsError(f"Running on a GPU needs {' and '.join(missing)}. {_INSTALL}")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [Gpu(0, "Triton's interpreter", "", INTERPRETER_BYTES, INTERPRETER_BYTES, is_interpreted=True)]
    if (built_for := _torch_cuda_version()) is None:
        raise SettingsError(f"The installed PyTorch was built without CUDA. Uninstall it first. {_INSTALL}")
    driver = _Driver()
    if (offered := driver.integer("cuDriverGetVersion") // 1000) < built_for:
        raise SettingsError(
            f"The installed PyTorch needs CUDA {built_for}, and the NVIDIA driver offers {offered}. "
            "The PyTorch on PyPI needs CUDA 13, which comes with driver 580. "
            f"Update the driver, install a PyTorch built for CUDA {offered}, or use --devices cpu."
        )
    indices = range(driver.integer("cuDeviceGetCount"))
    if usable := [driver.describe(index) for index in indices if driver.generation(index) >= _OLDEST_GENERATION]:
        _require_compiler()
        return usable
    raise SettingsError("No GPU here has compute capability 8.0 (Ampere) or later. Use --devices cpu.")


def describe_driver() -> str:
    """Says which CUDA the driver offers, or why it cannot be asked. It needs neither PyTorch nor Triton."""
    try:
        major, rest = divmod(_Driver().integer("cuDriverGetVersion"), 1000)
    except SettingsError as error:
        return str(error)
    return f"NVIDIA, for CUDA {major}.{rest // 10}"


def _require_compiler() -> None:
    """Checks for a C compiler now, since Triton would miss it only after all weights are loaded."""
    has_headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    if not (os.environ.get("CC") or (has_headers and any(map(shutil.which, ("gcc", "clang"))))):
        raise SettingsError(
            "Triton builds its launchers with a C compiler and Python's headers. "
            "Install them (on Debian, gcc and python3-dev), name a compiler in CC, or use --devices cpu."
        )


def _torch_cuda_version() -> int | None:
    spec = find_spec("torch")
    source = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    found = re.search(r"^cuda\b.*= *['\"](\d+)\.", source, re.MULTILINE)
    return int(found[1]) if found else None


class _Driver:
    """Calls CUDA's driver API. None of these calls makes a context, which would take memory on every card."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise SettingsError(
                "No NVIDIA driver was found (libcuda.so.1). Install one, start the container with its GPUs, "
                "or use --devices cpu."
            ) from error
        self._call("cuInit", 0)

    def integer(self, function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        self._call(function, ctypes.byref(result), *arguments)
        return result.value

    def generation(self, index: int) -> int:
        return self.integer("cuDeviceGetAttribute", _MAJOR_CAPABILITY, self.integer("cuDeviceGet", index))

    def describe(self, index: int) -> Gpu:
        device = self.integer("cuDeviceGet", index)
        name, raw_uuid, total = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16), ctypes.c_size_t()
        self._call("cuDeviceGetName", name, len(name), device)
        self._call("cuDeviceGetUuid", raw_uuid, device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
        uuid = f"GPU-{UUID(bytes=raw_uuid.raw)}"
        return Gpu(index, name.value.decode(), uuid, total.value, _free_bytes(uuid, total.value))

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status == _NO_DEVICE:
            raise SettingsError("The NVIDIA driver shows no GPU. Check CUDA_VISIBLE_DEVICES, or use --devices cpu.")
        if status:
            raise SettingsError(
                f"The NVIDIA driver failed ({function} gave error {status}). Check nvidia-smi, or use --devices cpu."
            )


def _free_bytes(uuid: str, total_bytes: int) -> int:
    """Asks NVML for the card's free memory. If NVML cannot say, the card counts as empty."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return total_bytes
    # NVML writes the total, free and used bytes, in that order.
    handle, memory = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    failed = (
        library.nvmlInit_v2()
        or library.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))
        or library.nvmlDeviceGetMemoryInfo(handle, memory)
    )
    return total_bytes if failed else min(total_bytes, int(memory[1]))
