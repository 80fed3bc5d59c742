# shellcheck shell=sh
# shellcheck disable=SC2016
# Lists what has changed since the time $1 at or below the paths on stdin, in NUL-ended fields:
# "fPATH" for a file, "lPATH" and its target for a link, and "dPATH" for a folder, with "cPATH" for
# each of its children. Each path that exists is a "cPATH" too. Caches are passed over.
# All that was written is in the folder $2: the workspace, or its upper layer.
export LC_ALL=C SINCE="@$1" WRITTEN="$2" WORKSPACE="$PWD"
xargs -0r sh -c '
    find "$@" -maxdepth 0 -printf "c%p\0"
    cd "$WRITTEN"
    find "$@" -type d \( -name __pycache__ -o -name .cache \) -prune -o -newerct "$SINCE" \
        \( -type l -printf "l%p\0%l\0" -o ! -type d -printf "f%p\0" -o -printf "d%p\0" \)
    find "$@" -type d \( -name __pycache__ -o -name .cache \) -prune -o -type d -newerct "$SINCE" \
        -exec sh -c "cd \"\$WORKSPACE\"; find \"\$@\" -mindepth 1 -maxdepth 1 -printf \"c%p\\0\"" sh {} +
' sh 2> /dev/null
printf '\0'
