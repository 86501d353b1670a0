"""Finding GPUs, with a scripted driver in place of NVIDIA's."""

from types import SimpleNamespace

import pytest

from tokenmill.config import gpus
from tokenmill.config.gpus import Gpu, describe_driver, find_gpus
from tokenmill.errors import SettingsError


def driver(generations=(9,), version=13000, init_status=0):
    def giving(answer):
        def function(result, *arguments):
            target = getattr(result, "_obj", result)
            target.value = answer(*arguments)
            return 0

        return function

    return SimpleNamespace(
        cuInit=lambda flags: init_status,
        cuDriverGetVersion=giving(lambda: version),
        cuDeviceGetCount=giving(lambda: len(generations)),
        cuDeviceGet=giving(lambda index: index),
        cuDeviceGetAttribute=giving(lambda attribute, device: generations[device]),
        cuDeviceGetName=giving(lambda length, device: b"Card %d" % device),
        cuDeviceGetUuid=giving(lambda device: bytes(range(1, 17))),
        cuDeviceTotalMem_v2=giving(lambda device: 80 << 30),
    )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(library, torch_cuda="'13.0'", installed=("torch", "triton"), tools=("gcc", "Python.h")):
        def open_library(name):
            if library is None or name != "libcuda.so.1":
                raise OSError(name)
            return library

        (tmp_path / "version.py").write_text(f"debug = False\ncuda: Optional[str] = {torch_cuda}\nhip = '6.1'\n")
        package = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
        for name in tools:
            (tmp_path / name).touch(0o755)
        for name in ("TRITON_INTERPRET", "CC"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(gpus, "sysconfig", SimpleNamespace(get_path=lambda *_: tmp_path))
        monkeypatch.setattr(gpus, "find_spec", lambda name: package if name in installed else None)
        monkeypatch.setattr(gpus.ctypes, "CDLL", open_library)

    return set_up


def test_cards_that_are_too_old_are_left_out(machine):
    machine(driver(generations=(7, 9)))
    assert find_gpus() == [Gpu(1, "Card 1", "GPU-01020304-0506-0708-090a-0b0c0d0e0f10", 80 << 30, 80 << 30)]


@pytest.mark.parametrize(
    ("library", "options", "message"),
    [
        (None, {"installed": ()}, "needs torch and triton. Install the `cuda` extra"),
        (driver(), {"torch_cuda": "None"}, "built without CUDA.*`cuda` extra"),
        (None, {}, "No NVIDIA driver"),
        (driver(init_status=100), {}, "CUDA_VISIBLE_DEVICES"),
        (driver(init_status=803), {}, "cuInit gave error 803"),
        (driver(version=12040), {}, "needs CUDA 13, and the NVIDIA driver offers 12.*PyPI.*driver 580"),
        (driver(generations=(7,)), {}, "compute capability 8.0"),
        (driver(), {"tools": ["Python.h"]}, "C compiler"),
        (driver(), {"tools": ["clang"]}, "Python's headers"),
    ],
)
def test_each_cause_is_named_with_a_remedy(machine, library, options, message):
    machine(library, **options)
    with pytest.raises(SettingsError, match=f"{message}.*--devices cpu"):
        find_gpus()


def test_the_driver_is_described_even_without_pytorch(machine):
    machine(driver(version=12040), installed=())
    assert describe_driver() == "NVIDIA, for CUDA 12.4"
