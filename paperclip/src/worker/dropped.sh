# shellcheck shell=sh
# Prints the commit that Paperclip uploaded, which has no history, and then a patch of what differs
# from it in the folders that Paperclip drops. It uploads none of those outside a repository.
exec 2> /dev/null
command -v git > /dev/null || exit 0
set -e -- ':!.paperclip-runtime'
for it in node_modules vendor dist build out coverage .next .turbo .cache; do
    set -- "$@" ":(glob)**/$it" ":(glob)**/$it/**"
done
own=$(mktemp -d)
[ -e .git ] || { export GIT_DIR="$own" GIT_WORK_TREE="$PWD" && git init -q; }
export GIT_INDEX_FILE="$own/copy"
[ ! -e .git/index ] || cp -p .git/index "$GIT_INDEX_FILE"
base=$(git rev-list --max-parents=0 --first-parent HEAD) || true
echo "$base"
git ls-files -z --modified --others --exclude-standard --exclude=node_modules -- "$@" |
    git update-index -z --add --remove --replace --stdin
git diff-index --cached --patch --binary "${base:-$(git mktree < /dev/null)}" -- "$@"
