# shellcheck shell=sh
# Brings the repository up to the host's.
#   $1     new or keep
#   $2     its object format
#   $3 $4  the branch and the commit for HEAD; with neither, it stays
#   stdin  a tar archive for .git/sandlease, whose folder "in" is for this script alone
set -e
export LC_ALL=C GIT_CONFIG_GLOBAL=/dev/null GIT_DEFAULT_REF_FORMAT=files
unset TAR_OPTIONS GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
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
own=.git/sandlease in=.git/sandlease/in
rm -rf $in
mkdir -p $in .git/info
tar --extract --touch --no-same-owner --no-same-permissions --file - --directory $own
# The last entry: tar may not notice an archive that is cut short.
[ -e $in/end ]

if [ -e $in/config ]; then
    # Without the filter shim, filtered files look modified. The host still filters what comes back.
    if command -v perl >/dev/null; then cat $in/filters >>$in/config; fi
    git config --file $in/config core.attributesFile "$PWD/$own/attributes"
    mv $in/attributes $in/exclude .git/info/
    mv $in/config $own/
    if ! grep -qs sandlease/config .git/config; then
        printf '%s\n' '[maintenance]' 'auto = false' '[user]' 'name = sandlease agent' \
            'email = agent@sandlease.invalid' '[include]' 'path = sandlease/config' >>.git/config
    fi
fi
if [ -s $in/pairs ]; then cat $in/pairs >>$own/pairs; fi
# Earlier cuts of a shallow clone stay, since the agent's commits may rest on them.
if [ -s $in/shallow ]; then : >>.git/shallow; sort -uo .git/shallow .git/shallow $in/shallow; fi
if [ -s $in/pack ]; then git index-pack --stdin <$in/pack >/dev/null; fi
if [ -s $in/packed-refs ]; then mv $in/packed-refs .git/; fi
for refs in $in/deletions $in/updates; do
    if [ -s "$refs" ]; then git update-ref --no-deref --stdin <"$refs"; fi
done
if [ -n "$3$4" ]; then
    if [ -n "$3" ]; then git symbolic-ref HEAD "$3"
    else git update-ref --no-deref HEAD "$4"; fi
    # An index that is kept spares git the reading of each file, but has its old marks.
    if git ls-files -v 2>/dev/null | grep -qv '^H' || ! git read-tree --reset "${4:---empty}" 2>/dev/null
    then
        rm -f .git/index
        git read-tree "${4:---empty}"
    fi
    # It fails for a path that is staged on the host and not committed.
    if [ -s $in/sparse ]; then git update-index -z --skip-worktree --stdin <$in/sparse || true; fi
fi
rm -rf $in
