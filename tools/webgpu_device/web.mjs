// Runs the model that is its argument with onnxruntime-web, as a browser would. See README.md.
import { readFileSync } from "node:fs";
import { create, globals } from "webgpu";

Object.assign(globalThis, globals);
Object.defineProperty(globalThis, "navigator", { value: { gpu: create([]), userAgent: "" } });

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
}

// Unlike a browser, this binding refuses a view of the runtime's shared memory.
const { writeBuffer } = GPUQueue.prototype;
GPUQueue.prototype.writeBuffer = function (buffer, offset, view, ...range) {
  writeBuffer.call(this, buffer, offset, view.slice(), ...range);
};

// Nothing else tells a run on the device from one that fell back to WebAssembly.
let dispatches = 0;
const { dispatchWorkgroups } = GPUComputePassEncoder.prototype;
GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...sizes) {
  dispatches += 1;
  dispatchWorkgroups.apply(this, sizes);
};

const { env, InferenceSession, Tensor } = await import("onnxruntime-web/webgpu");
const wasm = import.meta.resolve("onnxruntime-web/ort-wasm-simd-threaded.asyncify.wasm");
Object.assign(env.wasm, { numThreads: 1, wasmBinary: readFileSync(new URL(wasm)) });

const session = await InferenceSession.create(readFileSync(process.argv[2]), { executionProviders: ["webgpu"] });
const feed = mapValues(JSON.parse(readFileSync(0)), ({ type, data, dims }) => new Tensor(type, data, dims));
const results = await session.run(feed);
const outputs = mapValues(results, ({ type, data, dims }) => ({ type, dims, data: Array.from(data, Number) }));
// The device would keep the process alive.
process.stdout.write(JSON.stringify({ outputs, dispatches }) + "\n", () => process.exit(0));
