cluster_name: default
provider:
  type: local
  head_ip: 10.0.0.1
  external_head_ip: 203.0.113.1
  worker_ips: [10.0.0.2, 10.0.0.3, 10.0.0.4]
auth:
  ssh_user: ubuntu
max_workers: 2
head_start_ray_commands:
  - ray stop
