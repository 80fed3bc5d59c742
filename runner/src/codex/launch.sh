# shellcheck shell=bash disable=SC2154 # The caller finds the agent.
# Starts Codex with these arguments. Four NUL-ended fields come first on stdin, then the prompt.
field() { IFS= read -r -d '' "$1" || exit; }
field token && field settings && field servers && field schema

# Only conversations stay, so that no earlier run can leave settings, hooks or trust for this one.
export CODEX_HOME=$HOME/.sandlease-codex
mkdir -p "$CODEX_HOME" && find "$CODEX_HOME/" -mindepth 1 -maxdepth 1 ! -name sessions -exec rm -rf {} + || exit
unset OPENAI_API_KEY CODEX_API_KEY
# An MCP server gets only the variables that it is given by name.
names=$(compgen -e | sed 's/.*/"&",/' | tr -d '\n')
# The servers' settings may hold secrets, so the file is in memory where it can be, and has no name.
file=$(mktemp -p /dev/shm 2> /dev/null || mktemp) && exec 5<> "$file" && rm "$file" || exit
ln -s /dev/fd/5 "$CODEX_HOME/config.toml" || exit
printf '%s\n' "model_providers.gate.base_url = \"$OPENAI_BASE_URL\"" "$settings" \
    "${servers//'env_vars = []'/env_vars = [$names]}" >&5 || exit
exec "$agent" exec "$@" - 3< <(printf %s "$token") 4< <(printf %s "$schema")
