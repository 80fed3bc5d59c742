# shellcheck shell=bash
# Leads $agent to the native program, as npm's launcher would drop the token's pipe.
agent=$(readlink -f "$(command -v "$agent")") || { echo "codex was not found" >&2 && exit 127; }
for native in "${agent%/*}"/../{node_modules/@openai,..}/codex-linux-*/vendor/*/bin/codex; do
    [[ ! -x $native ]] || agent=$native
done
# Without this, each command fails and the turn succeeds.
"${agent%/*}/codex-code-mode-host" --help > /dev/null ||
    { echo "Codex can run no commands; put a working codex-code-mode-host beside $agent" >&2 && exit 1; }
