# shellcheck shell=sh
# shellcheck disable=SC2016
# Prints, NUL-ended, each path that has changed since the time $1 and has one of the lines of stdin
# in its content, its name or its link's target. $2 is true if the sandbox is confined.
export LC_ALL=C
TEXTS=$(cat) && export TEXTS || exit
since=@$1 user=$(id -u)
# What its owner has shut, the agent could open again.
changed() {
    find "$top" -xdev -ignore_readdir_race \
        -type d \( -readable -executable -o -uid "$user" -exec chmod u+rx {} \; -o -prune \) -false \
        -o -newerct "$since" "$@"
}
search() {
    top=$1
    { changed -printf '%p\0' -type l -printf '%p -> %l\0' | grep -zaFf /dev/fd/3; } 3<<END
$TEXTS
END
    changed -type f \( -readable -o -uid "$user" -exec chmod u+r {} \; \) \
        -exec sh -c 'printf "%s\n" "$TEXTS" | grep -lZaFf - -- "$@"; [ $? -lt 2 ]' sh {} +
}
search "$HOME" && search "$PWD" || exit
# Without walls, the rest is the host's.
[ "$2" = true ] || exit 0
while read -r _ at _ options _; do
    case $at:$options in "$HOME"/*:rw*) search "$at" </dev/null 2>/dev/null ;; esac
done </proc/self/mounts
# A sandbox may lack these, or be barred from parts of them.
for other in /tmp /var/tmp /dev/shm /; do search "$other" 2>/dev/null; done
exit 0
