"""Names that running clusters and users' scripts hold, and that therefore never change."""

# How the ids of jobs begin: those of users, of our own tests, and of shells.
JOB_PREFIX, CHECK_PREFIX, SHELL_PREFIX = "job-", "check-", "shell-"

# In a node's own folder: the cluster's key for TLS, with this host's certificate.
KEY_FILE = "tls.pem"
RAY_TLS_VARIABLE, RAY_TLS_FILES = "RAY_USE_TLS", ("RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")

NODE_DIR_VARIABLE = "RAYBOOTSTRAP_NODE_DIR"
# The same, in a user's own shell, which `down` must not take for one of the node's processes.
SHELL_NODE_DIR_VARIABLE = "RAYBOOTSTRAP_SHELL_NODE_DIR"
# Ray gives the first to each worker of a job, and the second to the driver of a submitted job.
RAY_JOB_VARIABLE, RAY_JOB_CONFIG_VARIABLE = "RAY_JOB_ID", "RAY_JOB_CONFIG_JSON_ENV_VAR"
HOST_VARIABLE = "RAYBOOTSTRAP_HOST"
JOB_VARIABLE = "RAYBOOTSTRAP_JOB"
# The socket of the supervisor that a process runs under.
RELAY_VARIABLE = "RAYBOOTSTRAP_RELAY"
# The terms on which a process of a job that may restart runs. `core.cluster.lease` has them.
LEASE_VARIABLE = "RAYBOOTSTRAP_LEASE"
# Tells a job's Pythons where to note the files that they write in a `--cwd`.
CLAIMS_VARIABLE = "RAYBOOTSTRAP_CLAIMS"
# Tells the Pythons of a job with snapshots to record when their optimizers step.
STEPS_VARIABLE = "RAYBOOTSTRAP_RECORD_STEPS"
# Tells them where to find the notes that a restore may have parted from their save.
READS_VARIABLE = "RAYBOOTSTRAP_WATCHED_NOTES"
# Marks a process that needs what Ray's daemons need. It is not passed on.
DAEMON_VARIABLE = "RAYBOOTSTRAP_AS_RAY_DAEMON"
# Set under a scheduler that sends SIGTERM to every process of a job. Ours outlive it, to give ranks time.
SHIELD_VARIABLE = "RAYBOOTSTRAP_OUTLIVE_SIGTERM"
# How many of a host's CPUs a scheduler has given.
CPUS_VARIABLE = "RAYBOOTSTRAP_CPUS"
# Set inside a container that `image` has started.
CONTAINER_VARIABLE = "RAYBOOTSTRAP_CONTAINER"
CUDA_DRIVER = "libcuda.so.1"


def entry_script(cluster: str, host: str) -> str:
    """From the home. With no arguments it says whether the container runs, and with some it runs them inside."""
    return f".raybootstrap/clusters/{cluster}/containers/{host}.sh"


def image_folder(name: str) -> str:
    """From the home."""
    return f".raybootstrap/images/{name}"
