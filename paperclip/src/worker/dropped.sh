# shellcheck shell=sh
# Prints HEAD, and then a patch of what differs from it in the folders that Paperclip drops.
[ -e .git ] && git rev-parse --verify --quiet HEAD || exit 0
set -e -- ':!.paperclip-runtime'
for it in node_modules vendor dist build out coverage .next .turbo .cache; do
    set -- "$@" ":(glob)**/$it" ":(glob)**/$it/**"
done
GIT_INDEX_FILE=$(mktemp -u)
export GIT_INDEX_FILE
git read-tree HEAD
git ls-files -z --modified --others --exclude-standard --exclude=node_modules -- "$@" |
    git update-index -z --add --remove --replace --stdin
git diff-index --cached --patch --binary HEAD
