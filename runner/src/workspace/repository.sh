# shellcheck shell=sh
# Describes the repository in NUL-ended fields.
#   $1     refs, or commits (also send new commits)
#   stdin  one ^ID line for each commit that the host has
export LC_ALL=C GIT_DIR=.git GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1
mode=$1
# A damaged repository can make git wait for ever, which must not cost the files.
patience=30
git() { timeout --foreground $patience git -c core.fsmonitor=false "$@" 2>/dev/null; }
state=broken
if [ -d .git ] && [ ! -L .git ] && git rev-list --all --max-count=1 >/dev/null; then
    head=$(git rev-parse --quiet --verify HEAD)
    if [ -z "$head" ] || git cat-file -e "$head^{tree}"; then state=whole; fi
fi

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
