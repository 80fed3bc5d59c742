# shellcheck shell=sh
# Runs the arguments after the first with that as PATH. Only the sandbox knows its own PATH, so
# this is where the folders of its agents and its bash are added.
wanted=$1
shift
for name in claude codex bash; do
    # shellcheck disable=SC2030
    ! needed=$(command -v "$name") || (PATH=$wanted && command -v "$name" > /dev/null) ||
        wanted=${wanted:+$wanted:}${needed%/*}
done
# shellcheck disable=SC2031 # The subshell only tried it.
export SANDLEASE_PATH="$PATH" PATH="$wanted"
exec "$@"
