"""Keeps a job that runs in an earlier job's folder on the hosts that have that job's files."""

from raybootstrap.model.jobs import Job, JobRequest


def on_hosts_of(request: JobRequest, earlier: Job, nodes: int, members: list[str]) -> JobRequest:
    """Restricts a request to the hosts that have the earlier job's files.

    `nodes` is how many hosts the earlier job takes. A request that names hosts, or needs more, is left as it is.
    """
    if request.is_driver or request.hosts or earlier.launcher == "ray" or (request.nodes or 0) > nodes:
        return request
    if earlier.exit_status is not None and earlier.hosts:
        hosts = [host for host in earlier.hosts if host not in request.exclude][: request.nodes]
        return request.model_copy(update={"hosts": tuple(hosts or earlier.hosts)})
    # It may yet start or restart anywhere, so the job's controller chooses among the hosts that have its folder.
    lacking = [host for host in members if host not in earlier.folders]
    return request.model_copy(update={"nodes": request.nodes or nodes, "exclude": (*request.exclude, *lacking)})
