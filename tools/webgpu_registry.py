"""Write the kernels of ONNX Runtime's WebGPU provider as JSON, for `make_kernel_tables.py --webgpu`.

Run it with the Python of tools/webgpu_device, which has the provider and a device.
"""

import json
import sys
from pathlib import Path

import onnxruntime
import onnxruntime_ep_webgpu as plugin
from onnxruntime.capi._pybind_state import get_registered_ep_kernel_defs

_NO_END = 2**31 - 1


def main() -> None:
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    rows = [
        {
            "op": kernel.op_name,
            "domain": kernel.domain,
            "versions": [None if each == _NO_END else each for each in kernel.version_range],
            "types": {name: sorted(types) for name, types in sorted(kernel.type_constraints.items())},
        }
        for kernel in get_registered_ep_kernel_defs(plugin.get_ep_name())
    ]
    Path(sys.argv[1]).write_text("[\n" + ",\n".join(sorted(map(json.dumps, rows))) + "\n]\n")


if __name__ == "__main__":
    main()
