# shellcheck shell=sh
# shellcheck disable=SC2016
# Describes the workspace in NUL-ended fields. An empty field ends each list.
#   $1     unlock, to first make readable what the agent's own chmod hid
#   $2     seconds to wait first
#   $3     the workspace's upper layer, to list only the folders that were written
#   $4...  a test for find, which folders that need not be listed pass
export LC_ALL=C GIT_DIR=.git GIT_WORK_TREE=. GIT_CONFIG_GLOBAL=/dev/null GIT_NO_REPLACE_OBJECTS=1
# An empty workspace that stayed empty is told without starting a process.
is_empty() {
    for f in * .[!.]* ..?*; do if [ -e "$f" ] || [ -L "$f" ]; then return 1; fi; done
    [ -r . ]
}
if is_empty; then printf '0\0\0\0\0'; exit; fi
unlock=-false
[ "$1" = unlock ] && unlock=-true
[ "$2" = 0 ] || sleep "$2"
upper=$3
shift 3

# The files that are tracked though a rule may ignore them. A damaged repository can make git wait
# for ever, which must not cost the files.
tracked() {
    [ -d .git ] && [ ! -L .git ] && timeout --foreground 30 git -c core.fsmonitor=false \
        ls-files -z --cached --ignored --exclude-standard 2>/dev/null
}
walk() { find . -ignore_readdir_race -mindepth 1 "$@"; }
# shellcheck disable=SC2185 # The paths come on stdin.
children() { find -files0-from - -ignore_readdir_race -mindepth 1 -maxdepth 1 "$@" <"$list"; }
# The whole walk is needed if other files may be ignored than before, or if a folder is locked or
# very deep.
folders=
if [ -n "$upper" ] && list=$(mktemp) && trap 'rm -f "$list"' EXIT &&
    (cd "$upper" && find . -ignore_readdir_race \( -iname .git -o "$@" \) -prune -o \
        -type d -print0 -o -name .gitignore -exec false {} +) >"$list" &&
    { [ ! -e "$upper/.git/index" ] || [ -z "$(tracked | head -c 1)" ]; } && children -false
then
    folders='d 0 0 %p\0\0'
    walk() { children "$@"; }
fi 2>/dev/null

printf '%s\0' "$(date +%s.%N)"

# Each .gitignore: its path and its text.
walk -type d \( \( -iname .git -o "$@" \) -prune -o \
    $unlock ! -perm -500 -exec chmod u+rx {} \; -o -readable -executable -o -prune \) -o \
    -name .gitignore -type f -size -1048576c \( -readable -o $unlock -exec chmod u+r {} \; \) \
    -exec sh -c 'for f; do printf "%s\0" "${f#./}"; tr -d "\0" <"$f"; printf "\0"; done' sh {} + || exit
printf '\0'

[ -n "$folders" ] || tracked
printf '\0'

# Every entry but the folders that can be entered: "TYPE MODE SIZE PATH", and then a file's inode
# and change time, or a link's target. With an upper layer, folders have the type d, and those that
# were written come again with the type w.
walk \
    -type f -printf 'f %m %s %p\0%i %C@\0' \( -perm -400 -o ! $unlock -o -exec chmod u+r {} \; -o -true \) -o \
    -iname .git -printf 'g 0 0 %p\0\0' -prune -o \
    -type d \( \( "$@" \) -prune -o -readable -executable -printf "$folders" -o \
        -printf 'U 0 0 %p\0\0' -prune \) -o \
    -printf '%y %m %s %p\0%l\0' || exit
if [ -n "$folders" ]; then sed -z 's/.*/w 0 0 &\x00/' "$list" || exit; fi
printf '\0'
