# shellcheck shell=sh disable=SC2154 # The caller sets the folder.
# `pack ID` writes a conversation to stdout, with any files beside it that bear its id. `unpack`
# reads one, and prints its file's name.
unset TAR_OPTIONS
if [ "$1" = pack ]; then
    file=$(find "$folder/" -maxdepth 4 -type f -name "*$2.jsonl" -print -quit 2> /dev/null)
    [ -n "$file" ] && cd "${file%/*}" && exec tar --create --file - -- *"$2"*
    exit 0
fi
mkdir -p "$folder/resumed" && cd "$folder/resumed" && tar --extract --no-same-owner --file - && ls -- *.jsonl
