# shellcheck shell=bash disable=SC2154 # The caller finds the agent.
# Starts Codex with these arguments. Four NUL-ended fields come first on stdin, then the prompt.
field() { IFS= read -r -d '' "$1" || exit; }
field token && field settings && field servers && field schema

# npm's launcher would drop the token's pipe.
agent=$(readlink -f "$(command -v "$agent")") || { echo "codex was not found" >&2 && exit 127; }
for native in "${agent%/*}"/../{node_modules/@openai,..}/codex-linux-*/vendor/*/bin/codex; do
    [[ ! -x $native ]] || agent=$native
done
# Without this, each command fails and the turn succeeds.
"${agent%/*}/codex-code-mode-host" --help > /dev/null ||
    { echo "Codex can run no commands; put a working codex-code-mode-host beside $agent" >&2 && exit 1; }

# Only conversations stay, so that no earlier run can leave settings, hooks or trust for this one.
export CODEX_HOME=$HOME/.sandlease-codex
mkdir -p "$CODEX_HOME" && find "$CODEX_HOME/" -mindepth 1 -maxdepth 1 ! -name sessions -exec rm -rf {} + || exit
unset OPENAI_API_KEY CODEX_API_KEY
# An MCP server gets only the variables that it is given by name.
names=$(compgen -e | sed 's/.*/"&",/' | tr -d '\n')
printf '%s\n' "model_providers.gate.base_url = \"$OPENAI_BASE_URL\"" "$settings" \
    "${servers//'env_vars = []'/env_vars = [$names]}" > "$CODEX_HOME/config.toml" || exit
exec "$agent" exec "$@" - 3< <(printf %s "$token") 4< <(printf %s "$schema")
