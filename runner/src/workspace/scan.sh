# shellcheck shell=sh
# Describes the workspace in NUL-ended fields. An empty field ends each list.
#   $1     the length of stdin
#   $2...  a test for find, which folders that need not be listed pass
#   stdin  the files to hash, NUL-ended
export LC_ALL=C GIT_DIR=.git GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1
# An empty workspace that stayed empty is told without starting a process.
is_empty() {
    for f in * .[!.]* ..?*; do if [ -e "$f" ] || [ -L "$f" ]; then return 1; fi; done
    [ -r . ]
}
size=$1; shift
if [ "$size" = 0 ] && is_empty; then printf '\0\0\0\0'; exit; fi

# Each .gitignore: its path and its text.
find . -ignore_readdir_race -mindepth 1 \
    \( -iname .git -o -type d \( "$@" -o ! \( -readable -executable \) \) \) -prune -o \
    -name .gitignore -type f -readable -size -1048576c -exec sh -c \
    'for f; do printf "%s\0" "${f#./}"; tr -d "\0" <"$f"; printf "\0"; done' sh {} + || exit
printf '\0'

# The files that are tracked though a rule ignores them.
# A damaged repository can make git wait for ever, which must not cost the files.
if [ -d .git ] && [ ! -L .git ]; then
    timeout --foreground 30 git -c core.fsmonitor=false \
        ls-files -z --cached --ignored --exclude-per-directory=.gitignore 2>/dev/null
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
