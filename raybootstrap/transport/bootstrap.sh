# Starts the agent with any Python from 3.8. Set above: $program, $python and $setup.
attempt() {
    command -v "$1" >/dev/null 2>&1 || return 0
    "$1" -I -S -c "$program"
    status=$?
    # Too old, or not runnable: it has read none of its input, so the next can have it.
    case $status in 2 | 99 | 126 | 127) return 0 ;; esac
    exit $status
}
case $python in "~/"*) python=$HOME/${python#"~/"} ;; esac
for candidate in "$python" /usr/bin/python3 python3 python /opt/conda/bin/python; do
    attempt "$candidate"
done
attempt "$(bash -l -i -c "$setup
command -v python3 || command -v python" </dev/null 2>/dev/null | tail -n 1)"
echo "no Python 3.8 or later was found" >&2
exit 127
