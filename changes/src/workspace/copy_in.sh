# shellcheck shell=sh
# Brings the workspace up to the host's.
#   $1     --touch, to give files the time of now, so that build tools see what is newer
#   stdin  parts that each follow a line with their length, then a tar archive
set -e
export LC_ALL=C
unset TAR_OPTIONS
part=$(mktemp)
trap 'rm -f "$part"' EXIT
take() { dd iflag=fullblock,count_bytes bs=64K count="$size" status=none; }
# Whole or not at all: a list that is cut short could end in the name of a parent folder.
next() { read -r size; take >"$part"; [ "$(wc -c <"$part")" -eq "$size" ]; }

next; xargs -0r rm -rf -- <"$part"
next; xargs -0r rmdir -- <"$part" 2>/dev/null || true

tar --extract "$@" --warning=no-timestamp --no-same-owner --no-same-permissions --file -
