# shellcheck shell=sh
# Writes stdin to $1, whole or not at all. Its size, $2, tells a cut connection from its end.
mkdir -p "${1%/*}/" && part=$(mktemp "${1%/*}/.upload.XXXXXX") || exit
cat > "$part" && [ "$(wc -c < "$part")" -eq "$2" ] && [ ! -d "$1" ] && mv -f "$part" "$1" && exit
rm -f "$part"
printf 'cannot write %s\n' "$1" >&2
exit 1
