# shellcheck shell=sh
# Describes the workspace in NUL-ended fields. An empty field ends each list.
#   $1     plain, refs (also describe the repository) or commits (also send new commits)
#   $2     the length of the first part of stdin
#   $3...  a test for find, which folders that need not be listed pass
#   stdin  the files to hash, NUL-ended; then one ^ID line for each commit that the host has
export LC_ALL=C GIT_DIR=.git GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1
# An empty workspace that stayed empty is told without starting a process.
is_empty() {
    for f in * .[!.]* ..?*; do if [ -e "$f" ] || [ -L "$f" ]; then return 1; fi; done
    [ -r . ]
}
mode=$1 size=$2; shift 2
if [ "$mode $size" = "plain 0" ] && is_empty; then printf '\0\0\0\0'; exit; fi

# A damaged repository can make git wait for ever, which must not cost the files.
patience=30
git() { timeout --foreground $patience git -c core.fsmonitor=false "$@" 2>/dev/null; }
state=broken
if [ -d .git ] && [ ! -L .git ] && git rev-list --all --max-count=1 >/dev/null; then
    head=$(git rev-parse --quiet --verify HEAD)
    if [ -z "$head" ] || git cat-file -e "$head^{tree}"; then state=whole; fi
fi

# Each .gitignore: its path and its text.
find . -ignore_readdir_race -mindepth 1 \
    \( -iname .git -o -type d \( "$@" -o ! \( -readable -executable \) \) \) -prune -o \
    -name .gitignore -type f -readable -size -1048576c -exec sh -c \
    'for f; do printf "%s\0" "${f#./}"; tr -d "\0" <"$f"; printf "\0"; done' sh {} + || exit
printf '\0'

# The files that are tracked though a rule ignores them.
if [ $state = whole ]; then
    git ls-files -z --cached --ignored --exclude-per-directory=.gitignore
fi
printf '\0'

# Every entry but the folders that can be entered: "TYPE MODE SIZE PATH" and a link's target
# or a file's change time.
find . -ignore_readdir_race -mindepth 1 \
    -iname .git -printf 'g 0 0 %P\0\0' -prune -o \
    -type d \( \( "$@" \) -prune -o -readable -executable -o -printf 'U 0 0 %P\0\0' -prune \) -o \
    -type f ! -readable -printf 'u 0 0 %P\0\0' -o \
    -type f -printf 'f %m %s %P\0%C@\0' -o \
    -printf '%y %m %s %P\0%l\0' || exit
printf '\0'

# "SHA256  ./PATH". Status 123 is a file that vanished, which then counts as changed.
if [ "$size" -gt 0 ]; then
    dd iflag=fullblock,count_bytes bs=64K count="$size" status=none |
        xargs -0r sh -c 'find "$@" -maxdepth 0 -type f -readable -print0 2>/dev/null' sh |
        xargs -0r sha256sum -z || [ $? = 123 ] || exit 1
fi
printf '\0'

[ "$mode" = plain ] && exit
printf '%s\0' $state
[ $state = whole ] || exit 0
printf '%s\0' "$(git symbolic-ref --quiet HEAD)" "$head" \
    "$(git for-each-ref --format='%(objectname) %(refname)')"
[ "$mode" = refs ] && exit

# Whether HEAD is new, the new commits that it does not lead to, and a bundle of them all.
patience=1800
known=$(cat)
new() { printf '%s' "$known${known:+
}" | git "$@" --ignore-missing --stdin; }
on_head=${head:+$(new rev-list --max-count=1 "$head" || echo "$head")}
elsewhere=$(new rev-list --max-count=10000 --branches ${head:+"^$head"})
printf '%s\0' "$on_head" "$elsewhere"
if [ -n "$on_head$elsewhere" ]; then new bundle create - ${head:+HEAD} --branches; fi
exit 0
