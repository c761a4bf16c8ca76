# Your own machines. From the root of the checkout:
#   ray up deploy/ray/machines.yaml
#   baton deploy deploy/small-3-nodes.yaml --on deploy/ray/machines.yaml
# Each needs Linux, Python 3.11 or later, sshd and rsync, and must accept the key below.
# For Kimi K2.5, each worker needs 700 GB free under ~/.cache, or HF_HOME set in its ~/.bashrc.
cluster_name: baton
provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2, 10.0.0.3]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # `ray up` copies it to the head, which starts the others
auth_mode: token

file_mounts: {~/baton: .}
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]
# To upgrade, raise the number below: Ray sends new code to workers only when their commands change.
setup_commands: [echo upgrade 0, ~/baton/deploy/ray/install.sh]

head_start_ray_commands:
  - ray stop --force
  - >-
    baton node --name head -- ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
# Every worker node runs this command, so it lists the prefill nodes by address. The rest decode.
# Ray's log monitor is off because it would keep running after `ray down`.
worker_start_ray_commands:
  - ray stop --force
  - >-
    baton node --name prefill=10.0.0.2 --name decode -- ray start --address=$RAY_HEAD_IP:6379
    --include-log-monitor=false
