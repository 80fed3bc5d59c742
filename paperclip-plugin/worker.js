// Becomes `sandlease paperclip-worker`: the binary beside this file, else on PATH, else Cargo's.
import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { isAbsolute, join } from "node:path";

const path = (process.env.PATH ?? "").split(":").filter(isAbsolute);
const folders = [import.meta.dirname, ...path, join(homedir(), ".cargo/bin")];
const binary = folders.map((folder) => join(folder, "sandlease")).find(existsSync);
if (!binary) throw new Error(`sandlease is not on PATH; link it into ${import.meta.dirname}`);
process.execve(binary, [binary, "paperclip-worker"], process.env);
