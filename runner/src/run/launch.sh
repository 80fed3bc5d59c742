# shellcheck shell=bash
# Starts Claude Code with the arguments given. Three NUL-ended fields come first on stdin, and
# each goes on through a pipe, so that none is in an argument, a variable or a file.
IFS= read -r -d '' credential && IFS= read -r -d '' system && IFS= read -r -d '' servers || exit 1

# An untrusted repository's settings are off, and with them its CLAUDE.md, so it is passed here.
instructions() {
    local file folder line
    for file in CLAUDE.md .claude/CLAUDE.md; do
        [[ -f $file ]] || continue
        folder=$(dirname "$file")
        cat -- "$file" && echo
        # A line such as "@AGENTS.md" brings in another file of the repository.
        while read -r line || [[ $line ]]; do
            line=${line#$'\xef\xbb\xbf'}
            line=${line%$'\r'}
            if [[ $line == @[!/~]* && -f $folder/${line#@} ]]; then
                cat -- "$folder/${line#@}" && echo
            fi
        done < "$file"
    done
}

# A key that came with the image would win over the one we were given.
[[ -z $credential ]] || unset ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN
trust=$1
shift
exec claude "$@" 3< <(printf %s "$credential") 5< <(printf %s "$servers") \
    4< <(printf %s "$system"; [[ $trust == trusted ]] || instructions | head -c 1048576)
