# shellcheck shell=sh
# Brings the repository up to the host's.
#   $1     new or keep
#   $2     its object format
#   $3 $4  the branch and the commit for HEAD; with neither, it stays
#   stdin  parts that each follow a line with their length
set -e
export LC_ALL=C GIT_CONFIG_GLOBAL=/dev/null
unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
part=$(mktemp)
trap 'rm -f "$part"' EXIT
take() { dd iflag=fullblock,count_bytes bs=64K count="$size" status=none; }
# Whole or not at all: a list that is cut short could end in the name of a parent folder.
next() { read -r size; take >"$part"; [ "$(wc -c <"$part")" -eq "$size" ]; }

if ! command -v git >/dev/null; then
    echo "git is not installed there, and a git workspace needs it; install it in the sandbox" >&2
    exit 1
fi
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false "$@"; }
if [ "$1" = new ]; then
    if [ -e .git ] || [ -L .git ]; then mv .git "$(mktemp -d "$HOME/broken-git.XXXXXX")"; fi
    git init --quiet --template= --initial-branch=main --object-format="$2"
fi
export GIT_DIR=.git GIT_WORK_TREE=.
# A git that was killed leaves its locks.
find .git -name objects -prune -o -name '*.lock' -type f -exec rm -f {} +
if ! git config --local user.email >/dev/null; then
    git config maintenance.auto false
    git config user.name 'sandlease agent'
    git config user.email agent@sandlease.invalid
fi
# Earlier cuts of a shallow clone stay, since the agent's commits may rest on them.
next; if [ -s "$part" ]; then : >>.git/shallow; sort -uo .git/shallow .git/shallow "$part"; fi
read -r size; if [ "$size" -gt 0 ]; then take | git index-pack --stdin >/dev/null; fi
next; git update-ref --no-deref --stdin <"$part"
next; git update-ref --no-deref --stdin <"$part"
next
if [ -n "$3$4" ]; then
    if [ -n "$3" ]; then git symbolic-ref HEAD "$3"
    else git update-ref --no-deref HEAD "$4"; fi
    rm -f .git/index
    git read-tree "${4:---empty}"
    # It fails for a path that is staged on the host and not committed.
    git update-index -z --skip-worktree --stdin <"$part" || true
fi
