# shellcheck shell=sh
# Kills each process that has the variable $1, which is NAME=VALUE.
for _ in 1 2 3 4 5; do
    found=$(grep -lszxF "$1" /proc/[0-9]*/environ | cut -d/ -f3)
    [ -n "$found" ] || break
    # shellcheck disable=SC2086 # It is a list of numbers.
    kill -KILL $found
done
