# shellcheck shell=sh
# Has Codex call the URL $1 and nothing else. It takes a provider only from its file.
mkdir -p "$CODEX_HOME" || exit 0
rest=$(grep -sv -e '# sandlease$' -e '^model_provider *=' "$CODEX_HOME/config.toml")
set -- "model_providers.gate = { name = 'gate', base_url = '$1', env_key = 'OPENAI_API_KEY' }"
case $rest in *analytics*) ;; *) set -- "$@" 'analytics.enabled = false' ;; esac
case $rest in *features*) ;; *) set -- "$@" 'features.plugins = false' ;; esac
{ printf '%s # sandlease\n' "model_provider = 'gate'" "$@"; printf '%s\n' "$rest"; } > "$CODEX_HOME/config.toml"
