# Starts the agent with any Python from 3.8. Set above: $program, $python, $setup and $no_python.
attempt() {
    command -v "$1" >/dev/null 2>&1 || return 0
    "$1" -I -S -c "$program"
    status=$?
    # Too old, without ssl, or not runnable: it has read none of its input, so the next can have it.
    case $status in 2 | 99 | 126 | 127) return 0 ;; esac
    exit $status
}
case $python in "~/"*) python=$HOME/${python#"~/"} ;; esac
for candidate in "$python" /usr/bin/python3 python3 python /opt/conda/bin/python; do
    attempt "$candidate"
done
found_by() {
    # Not in the command line, which every user can read.
    RAYBOOTSTRAP_SETUP=$setup bash "$@" -c 'eval "$RAYBOOTSTRAP_SETUP"
command -v python3 || command -v python' </dev/null 2>/dev/null | tail -n 1
}
# Without start-up files first, since they may never finish.
[ -z "$setup" ] || attempt "$(found_by --norc)"
attempt "$(found_by -l -i)"
echo "$no_python" >&2
exit 127
