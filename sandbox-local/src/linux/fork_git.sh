#!/bin/sh
# Git, for an overlay. That renames no folder of its lower layer, so `git mv` first has each copied
# up, which moving it there and back does. A line that runs the real git follows.
if [ "${1-}" = mv ]; then
    left=$#
    for path; do
        path=${path%/} left=$((left - 1))
        if [ $left != 0 ] && [ $left != $(($# - 1)) ] && [ -d "$path" ] && [ ! -L "$path" ]; then
            mv -T -- "$path" "$path.$$" && mv -T -- "$path.$$" "$path"
        fi
    done
fi
