import gc
import inspect
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from conversions import FOLDER

from amp_convert.runtime.engine import is_installed
from places import WEBGPU_DEVICE, Worker

# CI has no time for these, and each has a sibling that it runs. `ALL=1 .ci/run` runs them too.
EXTENDED = (
    "test_a_folder_passes_in_half_the_bytes[flan_t5_small-low]",
    "test_a_folder_passes_in_half_the_bytes[whisper_tiny-low]",
    "test_verify_fails_a_blanket_conversion_and_names_the_overflow[smollm2]",
    "test_a_real_model_builds_with_16_bit_weights_if_its_original_builds[smollm2-fp16]",
    "test_it_runs_no_more_nodes_than_its_original[smollm2]",
    "test_migraphx_takes_the_whole_model[smollm2]",
    "test_migraphx_takes_the_whole_model[gpt2]",
    "test_piper_with_one_sentence_is_right_on_others",
    "test_all_but_the_angles_are_fp16_and_the_greedy_text_is_the_originals[smollm2_past-low]",
    "test_it_runs_fused_on_every_card[smollm2_past-low]",
    "test_a_case_builds_if_its_original_does[many_places_that_cancel-bf16]",
    "test_a_case_builds_if_its_original_does[many_places_that_cancel-fp16]",
    "test_case[webgpu-many_places_that_cancel]",
    "test_every_flag_changes_its_row[token_count_from_encoder]",
)
# `-m quick` takes every test that has none of these marks, and is in none of these files and folders.
NOT_QUICK_MARKS = ("dry_run", "gpu", "real", "slow", "tensorrt", "webgpu")
NOT_QUICK = (
    "analysis/test_shapes.py",
    "benchmarks/",
    "cli/test_folders.py",
    "files/test_mutations.py",
    "pipeline/test_debug.py",
    "pipeline/test_expectations.py",
    "pipeline/test_plans.py",
    "report/test_advice.py",
    "report/test_browsers.py",
    "report/test_page.py",
    "runtime/test_worker.py",
    "samples/test_media.py",
    "samples/test_rare_inputs.py",
    "serve/test_decode.py",
    "serve/test_packing.py",
    "sweeps/",
    "test_docs.py",
    "tools/",
    "transforms/test_empty_rows.py",
    "transforms/test_exports.py",
    "transforms/test_own_attention.py",
    "transforms/test_shared_cache.py",
)


@cache
def has_gpu():
    tools = filter(shutil.which, ("nvidia-smi", "rocm-smi"))
    return any(subprocess.run([tool], capture_output=True).returncode == 0 for tool in tools)


@cache
def webgpu_failure():
    """Why the WebGPU provider or its software device cannot be had, or None. The first call installs them."""
    done = subprocess.run([*WEBGPU_DEVICE, "--self-test"], capture_output=True, text=True)
    return f"no WebGPU device: {done.stderr[-500:]}" if done.returncode else None


def pytest_configure(config):
    gc.set_threshold(200_000)  # As the command sets it. Graphs are many small objects that live long.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="conversions-")
        os.environ[FOLDER] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        path = item.path.relative_to(Path(__file__).parent).as_posix()
        if not path.startswith(NOT_QUICK) and not any(map(item.get_closest_marker, NOT_QUICK_MARKS)):
            item.add_marker("quick")
        if item.name in EXTENDED:
            item.add_marker("extended")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no GPU")
    if item.get_closest_marker("tensorrt") and not is_installed():
        (pytest.fail if os.environ.get("REQUIRE_TENSORRT") else pytest.skip)("install the tensorrt extra")
    if item.get_closest_marker("webgpu") and (failure := webgpu_failure()):
        (pytest.fail if os.environ.get("REQUIRE_WEBGPU") else pytest.skip)(failure)
    can_dry_run = (platform.system(), platform.machine()) == ("Linux", "x86_64") and shutil.which("gcc")
    if item.get_closest_marker("dry_run") and not can_dry_run:
        pytest.skip("the dry run needs Linux x86-64 and gcc")


def pytest_generate_tests(metafunc):
    """A test that is marked `runs_on` becomes one for each place. See places.py."""
    if mark := metafunc.definition.get_closest_marker("runs_on"):
        places = []
        for place in mark.args:
            needs = getattr(pytest.mark, place.mark)
            places.append(pytest.param(place, id=place.name, marks=[needs, pytest.mark.xdist_group(place.name)]))
        metafunc.parametrize("worker", places, indirect=True)


@pytest.fixture(autouse=True)
def same_random_numbers(request):
    """A module's `RNG` gives a test the same numbers, whichever tests its worker ran before."""
    generator = getattr(getattr(request.module, "RNG", None), "bit_generator", None)
    state = generator and generator.state
    yield
    if generator:
        generator.state = state


@pytest.fixture(scope="session")
def workers():
    started = {}
    with ExitStack() as stack:
        yield started
        for each in started.values():
            stack.callback(each.close)


@pytest.fixture(autouse=True)
def worker(request, workers, tmp_path_factory):
    """The process that the test is to run in, or None for this one."""
    if (place := getattr(request, "param", None)) is None:
        return None
    if place not in workers or not workers[place].is_alive:
        workers[place] = Worker(place, tmp_path_factory.mktemp(place.name))
    return workers[place]


def pytest_pyfunc_call(pyfuncitem):
    if (worker := pyfuncitem.funcargs["worker"]) is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    filters = [each for mark in pyfuncitem.iter_markers("filterwarnings") for each in mark.args]
    worker.run(pyfuncitem.path, pyfuncitem.originalname, arguments, filters)
    return True
