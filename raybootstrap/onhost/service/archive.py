"""Answers the head's requests about this host's copies of jobs' records and logs."""

from __future__ import annotations

import base64
import threading
from typing import Any, Callable

from raybootstrap.core.cluster import messages
from raybootstrap.core.cluster.messages import ArchivedJob, LogChunk, Request, Stored
from raybootstrap.core.debug import ignoring
from raybootstrap.core.jobs.records import JobRecord
from raybootstrap.core.records import NodeRecord
from raybootstrap.onhost.store import cordon_store, job_files, log_cap, log_segments, node_state, record_store
from raybootstrap.onhost.system.files import cluster_dir, list_dir
from raybootstrap.onhost.system.refusal import Refusal


class Archive:
    def __init__(self, node: NodeRecord, on_live_jobs: Callable[[bool], None]) -> None:
        """`on_live_jobs` is told whether the host knows of any live job."""
        self._node, self._cluster, self._on_live_jobs = node, node["cluster"], on_live_jobs
        self._live: set[str] = set()
        self._lock, self._log_cap = threading.Lock(), log_cap.LogCap(self._cluster)

    def load(self) -> None:
        live = [record.spec.id for record in record_store.live(self._cluster)]
        with self._lock:
            self._live.update(live)
            self._on_live_jobs(bool(self._live))

    def answer(self, request: Request[Any]) -> Any:
        if isinstance(request, messages.StoreJob):
            return self._store(request)
        if isinstance(request, messages.StoreCordons):
            return cordon_store.merge(self._cluster, request.cordons)
        if isinstance(request, messages.ListArchive):
            return self._list(request)
        if isinstance(request, messages.ReadJob):
            return record_store.read(self._cluster, request.job)
        if isinstance(request, messages.ReadLog):
            folder = job_files.job_dir(self._cluster, request.job)
            data, checksum = log_segments.read_raw(folder, request.part, request.offset)
            return LogChunk(request.job, request.part, request.offset, base64.b64encode(data).decode(), checksum)
        if isinstance(request, messages.AppendLog):
            chunk = request.chunk
            folder, data = job_files.job_dir(self._cluster, chunk.job), base64.b64decode(chunk.data)
            return log_segments.append_raw(folder, chunk.part, chunk.offset, data, chunk.checksum)
        raise Refusal("it is not the cluster's head", "Run `raybootstrap up`.", "cluster-down")

    def _store(self, request: messages.StoreJob) -> Stored:
        # Before the disk is touched, which may stall or be full.
        with self._lock:
            (self._live.discard if request.state.is_final else self._live.add)(request.job)
            self._on_live_jobs(bool(self._live))
        own = None if request.spec else record_store.read(self._cluster, request.job)
        if not (spec := request.spec or (own and own.spec)):
            raise Refusal(f"it has no copy of {request.job}")
        kept = record_store.write(self._cluster, JobRecord(spec, request.state, request.stop))
        if request.state.is_final:
            with ignoring(OSError, because="the next job to end does it"):
                self._log_cap.count(request.job)
        return Stored(kept.state if kept.state.version > request.state.version else None, kept.stop)

    def _list(self, request: messages.ListArchive) -> dict[str, ArchivedJob] | None:
        if node_state.shares_the_heads_home(self._node):
            return None
        everything = list_dir(cluster_dir(self._cluster) / "jobs") if request.everything else ()
        listed = {}
        for job in {*everything, *request.jobs, *record_store.live_ids(self._cluster)}:
            if record := record_store.read(self._cluster, job):
                sizes = log_segments.sizes(job_files.job_dir(self._cluster, job))
                parts = {str(start): size for start, size in sizes.items()}
                listed[job] = ArchivedJob(record.state.version, record.spec.order, record.state.is_final, parts)
        return listed
