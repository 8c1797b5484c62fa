"""Choosing a provider. The GPU builds are fakes: the CPU provider under another name."""

import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from amp_convert import convert_model
from amp_convert.cli.main import main
from amp_convert.errors import CannotRunError, InputError
from amp_convert.files.load import load
from amp_convert.runtime import providers
from amp_convert.serve import timing
from amp_convert.serve.session import Session
from amp_convert.serve.validation import mismatches
from amp_convert.spelling import as_arguments
from amp_convert.targets import PROVIDERS
from helpers import parse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CUDA, MIGRAPHX, ROCM, TENSORRT, RTX, WEBGPU, CPU = (each.full_name for each in PROVIDERS.values())


def model(kind="float"):
    return parse(f"g ({kind}[N] x) => ({kind}[N] y) {{ y = Identity(x) }}")


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Pose as a build with these providers. Returns the list of what each session asks for."""

    def pose(*names, broken=(), packages=("onnxruntime",)):
        asked = []

        class Fake(onnxruntime.InferenceSession):
            def __init__(self, model, settings, providers, **keywords):
                super().__init__(model, settings, [CPU], **keywords)
                wanted = [each for each in providers if each != CPU]
                asked.extend(wanted)
                self.names = [name for name, _ in wanted if name not in broken]

            def get_providers(self):
                return [*self.names, CPU]

        monkeypatch.setattr(onnxruntime, "InferenceSession", Fake)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU, *names])
        monkeypatch.setattr(providers, "installed_packages", lambda: list(packages))
        return asked

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    providers.start_failure.cache_clear()
    yield pose
    providers.start_failure.cache_clear()


@pytest.mark.parametrize(
    ("names", "chosen"),
    [((), CPU), ((WEBGPU,), CPU), ((ROCM,), ROCM), ((ROCM, MIGRAPHX), MIGRAPHX), ((MIGRAPHX, CUDA), CUDA)],
)
def test_the_order_of_preference(build, names, chosen):
    build(*names)
    assert Session(model()).provider == chosen


@pytest.mark.parametrize("name", [MIGRAPHX, ROCM])
def test_amd_gets_only_the_callers_options_and_real_bf16(build, name):
    asked = build(name)
    session = Session(model("bfloat16"), name, provider_options={"device_id": 1})
    assert asked[-1] == (name, {"device_id": 1})
    results = [session.run({"x": np.arange(start, 8.0)[::2]})["y"] for start in range(2)]
    assert [(each.dtype, each.tolist()) for each in results] == [
        (ml_dtypes.bfloat16, [0, 2, 4, 6]),
        (ml_dtypes.bfloat16, [1, 3, 5, 7]),
    ]


@pytest.mark.parametrize("name", ["cuda", "migraphx", "rocm"])
def test_a_missing_provider_names_its_package(build, name):
    build()
    with pytest.raises(CannotRunError, match=f"pip uninstall onnxruntime && pip install '{PROVIDERS[name].package}"):
        Session(model(), name)


def test_a_provider_that_does_not_start_is_an_error_if_asked_for_and_else_a_notice(build):
    build(MIGRAPHX, ROCM, broken=[MIGRAPHX])
    with pytest.raises(CannotRunError, match="MIGraphXExecutionProvider does not start"):
        Session(model(), "migraphx")
    with pytest.warns(RuntimeWarning, match="MIGraphXExecutionProvider does not start"):
        assert Session(model()).provider == ROCM


def test_a_model_that_the_gpu_refuses_does_not_move_to_the_cpu(build):
    build(ROCM)
    with pytest.raises(CannotRunError, match="ROCMExecutionProvider cannot load"):
        Session(parse("g (float[1] x) => (float[1] y) { y = com.microsoft.Nothing(x) }"))


def test_builds_that_overwrote_each_other_are_named(build):
    build(packages=["onnxruntime-gpu", "onnxruntime"])
    with pytest.warns(RuntimeWarning, match="overwritten.*pip install 'onnxruntime-gpu"):
        assert Session(model()).provider == CPU
    with pytest.raises(CannotRunError, match=r"overwritten.*pip uninstall onnxruntime-gpu onnxruntime "):
        Session(model(), "cuda")


def test_the_installed_build_is_found():
    assert len(providers.installed_packages()) == 1


def test_an_unknown_provider():
    with pytest.raises(InputError, match="choose from cuda, migraphx, rocm, tensorrt, tensorrt-rtx, webgpu, cpu"):
        Session(model(), "tpu")


def test_no_runtime_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(CannotRunError, match=r"\[cpu\], \[gpu\]"):
        Session(model())


def scaled(factor):
    return parse("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=np.float32(factor))


def test_tensorrt_is_used_only_when_it_is_named_and_leaves_the_rest_to_cuda(build):
    asked = build(TENSORRT, RTX, CUDA)
    assert Session(model(), cuda_graphs=0).provider == CUDA and TENSORRT not in dict(asked)
    assert Session(model(), "tensorrt", provider_options={"device_id": 1}).provider == TENSORRT
    (name, options), rest = asked[-2:]
    assert (name, str(options["trt_engine_cache_enable"]), rest) == (TENSORRT, "True", (CUDA, {"device_id": 1}))


@pytest.mark.parametrize(("name", "option"), [(TENSORRT, "trt_engine_cache_path"), (RTX, "nv_runtime_cache_path")])
def test_other_weights_under_the_same_names_get_another_engine_cache(build, name, option, tmp_path):
    asked, folders = build(name), []
    for factor, options in ((2, {}), (2, {}), (3, {}), (3, {"device_id": 1})):
        onnx.save(scaled(np.full(2048, factor)), path := tmp_path / "m.onnx", save_as_external_data=True, location="w")
        Session(path, name, provider_options=options)
        folders.append(Path(dict(asked)[name][option]))
        (tmp_path / "w").unlink()
    assert folders[0] == folders[1] and len(set(folders)) == 3
    assert all(folder.is_dir() and folder.is_relative_to(tmp_path / "cache") for folder in folders)


@pytest.mark.parametrize("options", [{"trt_engine_cache_path": "mine"}, {"trt_engine_cache_enable": 0}])
def test_the_callers_cache_options_win(build, options, tmp_path):
    asked = build(TENSORRT)
    Session(model(), "tensorrt", provider_options=options)
    assert dict(asked)[TENSORRT] == {"trt_engine_cache_enable": True} | options and not (tmp_path / "cache").exists()
    assert str(dict(asked)[TENSORRT]["trt_engine_cache_enable"]) in ("True", "False")  # The runtime takes no other.


def test_a_cache_that_cannot_be_made_names_the_remedy(build, tmp_path):
    build(TENSORRT)
    (tmp_path / "cache").touch()
    with pytest.raises(CannotRunError, match="XDG_CACHE_HOME"):
        Session(model(), "tensorrt")


@pytest.mark.parametrize("command", ["run {1}", "bench {0} {1} --runs=1", "verify {0} {1}"])
def test_the_commands_take_tensorrt(build, command, tmp_path, capsys, monkeypatch):
    build(TENSORRT)
    monkeypatch.setattr(timing, "_placed", lambda feed, _: (feed, None))  # A fake has no memory to place them in.
    onnx.save(scaled(2), original := tmp_path / "original.onnx")
    convert_model(original, target="tensorrt", check=False).save(converted := tmp_path / "converted.onnx")
    assert main([*(each.format(original, converted) for each in command.split()), "--provider=tensorrt"]) == 0
    assert TENSORRT in capsys.readouterr().out


def test_a_model_for_tensorrt_says_that_it_is_slow_on_cuda(build):
    build(CUDA)
    with pytest.warns(RuntimeWarning, match="slow on CUDAExecutionProvider: use provider tensorrt or tensorrt-rtx"):
        Session(convert_model(scaled(2), target="tensorrt", check=False), cuda_graphs=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cuda"}, "converted for cuda, but .* sums in 16 bits: .* target="),
        ({"target": "cuda", "dtype": "bf16"}, "cannot compute in bf16"),
        ({"target": "onnx"}, None),
        ({"target": "webgpu"}, None),
    ],
)
def test_webgpu_says_when_a_models_check_does_not_hold_there(options, message):
    product = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    converted = load(convert_model(product, check=False, **options).model)
    notices = [as_arguments(each) for each in mismatches(converted, PROVIDERS["webgpu"])]
    assert len(notices) == bool(message) and all(re.search(message, each) for each in notices)


def test_a_missing_plugin_is_installed_beside_the_runtime(build, monkeypatch):
    build()
    monkeypatch.setattr(providers, "find_spec", lambda _: None)
    with pytest.raises(CannotRunError, match="run `pip install 'onnxruntime-ep-nv-tensorrt-rtx'`"):
        Session(model(), "tensorrt-rtx")


def test_a_plugin_is_registered_once_and_given_its_device(build, monkeypatch):
    build()
    devices, given, plugin = [], [], PROVIDERS["tensorrt-rtx"].plugin
    cards = [SimpleNamespace(ep_name=RTX, ep_options={"device_id": str(number)}) for number in (1, 3)]
    module = SimpleNamespace(__spec__=ModuleSpec(plugin, None), get_library_path=lambda: "library")
    monkeypatch.setitem(sys.modules, plugin, module)
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: devices, raising=False)
    monkeypatch.setattr(
        onnxruntime, "register_execution_provider_library", lambda *_: devices.extend(cards), raising=False
    )
    monkeypatch.setattr(
        onnxruntime.SessionOptions, "add_provider_for_devices", lambda _, *each: given.append(each), raising=False
    )
    opened = onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, settings, _, **rest: opened(path, settings, [(RTX, {})], **rest)
    )
    providers._plugin_devices.cache_clear()
    assert Session(model(), "tensorrt-rtx", provider_options={"device_id": 1}).provider == RTX
    assert (
        devices == cards
        and given[-1][0] == cards[:1]
        and given[-1][1]["enable_cuda_graph"] == "0"
        and "nv_runtime_cache_path" in given[-1][1]
    )
    with pytest.raises(CannotRunError, match="finds no such GPU"):
        Session(model(), "tensorrt-rtx", provider_options={"device_id": 2})
    providers._plugin_devices.cache_clear()
