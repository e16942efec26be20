// Reads a JSON list of WGSL sources, and prints a list of what Tint objects to in each.
//
//   node tint.mjs FOLDER < sources.json     where install.sh has filled FOLDER
import { readFileSync, writeSync } from "node:fs";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const library = createRequire(resolve(process.argv[2], "package.json")).resolve("webgpu");
const { create } = await import(library);
const gpu = create(["backend=null"]);
const device = await (await gpu.requestAdapter()).requestDevice();

const objections = [];
for (const code of JSON.parse(readFileSync(0, "utf8"))) {
  device.pushErrorScope("validation");
  device.createShaderModule({ code });
  objections.push((await device.popErrorScope())?.message ?? null);
}
writeSync(1, JSON.stringify(objections));
process.exit(0); // the device would keep the process alive
