# shellcheck shell=bash disable=SC2154 # The caller finds the agent.
# Starts Claude Code with the arguments after the third. Three NUL-ended fields come first on
# stdin, and each goes on through a pipe, so that none is in an argument, a variable or a file.
mode=$1 resumed=$2 workspace=$3
shift 3
export SANDLEASE_CWD=$PWD
IFS= read -r -d '' credential && IFS= read -r -d '' system && IFS= read -r -d '' servers || exit 1

nested_folders() {
    find . -mindepth 1 \( -name .claude -print0 -o -name '.*' -o -name node_modules \) -prune 2> /dev/null
}

# Makes a folder with the repository's skills, commands and subagents, and no settings or plugins.
link_without_settings() {
    local into=$1/.claude folder skill
    [[ ! -d $into ]] || chmod u+w "$into"
    rm -rf "$1" && mkdir -p "$into/skills" || return
    ln -s "$PWD"/.claude/{agents,commands} "$into" || return
    # Claude Code would miss those of folders further down. The top's come first, and win a name.
    while IFS= read -r -d '' folder; do
        for skill in "$PWD/$folder"/skills/*/; do
            skill=${skill%/}
            [[ -d $skill && ! -e $skill/.claude-plugin ]] || continue
            [[ -e $into/skills/${skill##*/} ]] || ln -s "$skill" "$into/skills"
        done
    done < <(printf '.claude\0'; nested_folders)
    chmod a-w "$into"
}

if [[ $mode == without-settings ]]; then
    (cd "$workspace" && link_without_settings "$HOME/.sandlease-project") || exit
    set -- "$@" "--project-config-root=$HOME/.sandlease-project"
fi

# Claude Code keeps a conversation under the name of its working folder, which may have changed.
if [[ -n $resumed ]]; then
    projects=${CLAUDE_CONFIG_DIR:-$HOME/.claude}/projects
    here=$projects/$(pwd -P | perl -CS -pe 'chomp; s/[^a-zA-Z0-9]/-/g')
    mkdir -p "$here" && for file in "$projects"/*/"$resumed"*; do mv "$file" "$here"; done
fi 2> /dev/null

# A key that came with the image would win over the one we were given.
[[ -z $credential ]] || unset ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN
# Each cloud's mode has a variable of its own for the gate.
[[ -z $CLAUDE_CODE_USE_BEDROCK$CLAUDE_CODE_USE_MANTLE$CLAUDE_CODE_USE_VERTEX$CLAUDE_CODE_USE_FOUNDRY ]] ||
    export ANTHROPIC_{BEDROCK,BEDROCK_MANTLE,VERTEX,FOUNDRY}_BASE_URL="$ANTHROPIC_BASE_URL"
exec "$agent" "$@" \
    3< <(printf %s "$credential") 4< <(printf %s "$system") 5< <(printf %s "$servers")
